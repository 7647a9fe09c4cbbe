// What `hysparse convert` stores: another layout for a teacher's attention, and the tensors that it needs.
#pragma once

#include <memory>

#include "checkpoint/adapter.h"

namespace hysparse {

// Windows everywhere, but for some global layers. Their entries come from one layer's input and do not
// rotate, so prefill is linear and an edit reaches only so far.
Plan student_plan(Plan teacher, const std::filesystem::path& folder);

// Refuses a teacher whose last norm is not the one that the student recorded.
std::unique_ptr<Adapter> open_student(const std::filesystem::path& folder, const ModelConfig& teacher,
                                      const std::vector<TensorSpec>& tensors, const Matrix& last_norm);

}  // namespace hysparse
