#include "backend/cuda/delta_rule/delta_rule.h"

#include <algorithm>

namespace hysparse::cuda {

void delta_rule(Context& context, const DeltaRule& op) {
  const DeltaRulePlan& shape = op.shape;
  const bool suits_chunks = op.inputs.type == DType::bf16 && shape.key_dim == kChunkedDim &&
                            shape.value_dim == kChunkedDim && shape.taps == kChunkedTaps;
  const auto long_scans = static_cast<int>(std::ranges::count_if(
      op.scans.host, [&](const Scan& scan) { return suits_chunks && scan.rows > Scans::kReplayedRows; }));
  if (long_scans > 0) delta_rule_by_chunk(context, op, long_scans);
  delta_rule_by_token(context, op, long_scans);
}

}  // namespace hysparse::cuda
