#pragma once

#include "backend/cuda/context.h"
#include "backend/operations.h"

namespace hysparse::cuda {

void delta_rule(Context& context, const DeltaRule& op);

// The two ways to do it. The first takes the scans from `first_scan` on, and the second those before.
void delta_rule_by_token(Context& context, const DeltaRule& op, int first_scan);
void delta_rule_by_chunk(Context& context, const DeltaRule& op, int scans);

// What the second needs: bf16, and these sizes.
constexpr int kChunkedDim = 128;
constexpr int kChunkedTaps = 4;

}  // namespace hysparse::cuda
