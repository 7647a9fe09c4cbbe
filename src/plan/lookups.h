// Which rows of its tables, besides the embedding's, a model looks up for each token.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "hysparse/request.h"
#include "plan/plan.h"

namespace hysparse {

using TokenAt = std::function<Token(int32_t position)>;

int lookups_per_token(const Plan& plan);

// For each layer in turn, the row of each token. Nothing if the plan has no layer inputs.
void add_layer_input_rows(const Plan& plan, std::span<const Token> tokens, std::vector<int32_t>& rows);

// For each position in [begin, end), the rows of the n-grams that end there. Nothing if the plan has none.
void add_ngram_rows(const Plan& plan, const TokenAt& token_at, int32_t begin, int32_t end,
                    std::vector<int32_t>& rows);

}  // namespace hysparse
