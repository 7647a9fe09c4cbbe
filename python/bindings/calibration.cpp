#include "calibration.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "hysparse/calibrate.h"

namespace hysparse {

void bind_calibration(nanobind::module_& module) {
  module.attr("SHORTEST_PASSAGE") = kShortestPassage;
  nanobind::class_<Passage>(module, "Passage").def(nanobind::init<std::vector<Token>, bool>());
  module.attr("MOST_TIMING_NOISE") = kMostTimingNoise;
  nanobind::class_<Fact>(module, "Fact").def(nanobind::init<std::vector<Token>, std::vector<Token>>());
  nanobind::class_<CalibrationOptions>(module, "CalibrationOptions")
      .def(nanobind::init<>())
      .def_rw("fitting", &CalibrationOptions::fitting)
      .def_rw("trying", &CalibrationOptions::trying)
      .def_rw("checking", &CalibrationOptions::checking)
      .def_rw("max_loss", &CalibrationOptions::max_loss)
      .def_rw("max_retrieval_loss", &CalibrationOptions::max_retrieval_loss)
      .def_rw("facts", &CalibrationOptions::facts)
      .def_rw("reply_tokens", &CalibrationOptions::reply_tokens)
      .def_rw("model_name", &CalibrationOptions::model_name)
      .def_rw("start", &CalibrationOptions::start)
      .def_rw("output", &CalibrationOptions::output);
  nanobind::class_<Trial>(module, "Trial")
      .def_ro("method", &Trial::method)
      .def_ro("setting", &Trial::setting)
      .def_ro("held_out", &Trial::held_out)
      .def_ro("perplexity", &Trial::perplexity)
      .def_ro("loss", &Trial::loss)
      .def_ro("retrieval", &Trial::retrieval)
      .def_ro("first_token_seconds", &Trial::first_token_seconds)
      .def_ro("token_seconds", &Trial::token_seconds)
      .def_ro("speedup", &Trial::speedup)
      .def_ro("noise", &Trial::noise)
      .def_ro("seconds_left", &Trial::seconds_left)
      .def_ro("chosen", &Trial::chosen);
  nanobind::class_<CalibrationData>(module, "CalibrationData")
      .def_ro("dataset", &CalibrationData::dataset)
      .def_ro("sample_count", &CalibrationData::sample_count);
  module.def("calibrate", &calibrate, nanobind::call_guard<nanobind::gil_scoped_release>());
  module.def("calibration_data", &calibration_data);
}

}  // namespace hysparse
