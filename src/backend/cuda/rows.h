// The operations that treat each row by itself.
#pragma once

#include "backend/cuda/context.h"
#include "backend/operations.h"

namespace hysparse::cuda {

void mix_norm(Context& context, const MixNorm& op);
void mix_blocks(Context& context, const MixBlocks& op);
void add_update(Context& context, const AddUpdate& op);
void measure_update(Context& context, const MeasureUpdate& op);
void permute_rows(Context& context, const PermuteRows& op);
void gate_rows(Context& context, const GateRows& op);
void gate_by_match(Context& context, const GateByMatch& op);
void convolve(Context& context, const Convolve& op);
void scale_columns(Context& context, const ScaleColumns& op);
void move_columns(Context& context, const MoveColumns& op);
void angles(Context& context, const Angles& op);
void rotate_store(Context& context, const RotateStore& op);
void move_entries(Context& context, const MoveEntries& op);
void sample(Context& context, const Sample& op);

// A multiple of 4096 bytes.
void copy_by_kernel(Context& context, void* target, const void* source, int64_t bytes);

// From bf16 to FP8, with a scale for each row. The columns come in sixteens, and each such run gets the order
// in which packed weights have them: 0, 1, 8, 9, 2, 3, 10, 11 and so on.
void round_rows(Context& context, const Rows& input, const Rows& output, float* scales);

}  // namespace hysparse::cuda
