#pragma once

#include "checkpoint/json.h"
#include "plan/plan.h"

namespace hysparse {

Rotation plain_rotation(double theta, int rotated_dim);

// The rotation of the full-attention layers, or of all layers if the family has only one, from
// `rope_parameters` or from the older `rope_theta` and `rope_scaling`.
Rotation global_rotation(const Json& config, int head_dim, double default_theta, double default_share = 1);

// The rotation of window layers that have their own, which `rope_scaling` leaves alone.
Rotation window_rotation(const Json& config, int head_dim, double default_theta, double default_share = 1);

// `max_position_embeddings`, or more if a scaling stretches it.
int64_t context_length(const Json& config);

Json with_rope_scaling(const Json& config, const Json& scaling);

}  // namespace hysparse
