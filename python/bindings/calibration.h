#pragma once

#include <nanobind/nanobind.h>

namespace hysparse {

void bind_calibration(nanobind::module_& module);

}  // namespace hysparse
