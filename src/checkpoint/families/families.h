#pragma once

#include "checkpoint/family.h"

namespace hysparse {

Plan translate_hysparse(const Json& config);

Plan translate_llama(const Json& config);
Plan translate_mistral(const Json& config);

Plan translate_qwen2(const Json& config);
Plan translate_qwen3(const Json& config);
Plan translate_qwen3_moe(const Json& config);

}  // namespace hysparse
