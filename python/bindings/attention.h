#pragma once

#include <nanobind/nanobind.h>

namespace hysparse {

void bind_attention(nanobind::module_& module);

}  // namespace hysparse
