// The public C++ interface, as the module hysparse._native. Every call that can wait releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "attention.h"
#include "calibration.h"
#include "hysparse/bench.h"
#include "hysparse/cost.h"
#include "hysparse/engine.h"
#include "hysparse/models.h"
#include "hysparse/pages.h"
#include "hysparse/prune.h"
#include "hysparse/quantize.h"

namespace hysparse {
namespace {

namespace nb = nanobind;
using Ids = nb::ndarray<const Token, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Lets Python free the model at a moment of its choosing, even while other threads are calling it.
class EngineHandle {
 public:
  explicit EngineHandle(const EngineOptions& options) : engine_(std::make_shared<Engine>(options)) {}

  Generation submit(Request& request) const {
    const std::shared_ptr<Engine> engine = open();
    const nb::gil_scoped_release released;
    return engine->submit(std::move(request));
  }

  EngineInfo info() const { return open()->info(); }
  EngineStats stats() const { return open()->stats(); }

  void close() {
    std::shared_ptr<Engine> engine = std::move(engine_);
    const nb::gil_scoped_release released;
    engine.reset();
  }

 private:
  const std::shared_ptr<Engine>& open() const {
    if (!engine_) throw Error(ErrorKind::invalid_argument, "the engine is closed");
    return engine_;
  }

  std::shared_ptr<Engine> engine_;  // guarded by the GIL
};

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  static constexpr std::array kKinds{"invalid_argument", "checkpoint", "context_length",
                                     "out_of_memory",    "queue_full", "device"};
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("hysparse.error").attr("Error");
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
    PyErr_SetObject(type.ptr(), type(message, kKinds.at(static_cast<size_t>(error.kind()))).ptr());
  }
}

void bind_enumerations(nb::module_& module) {
  nb::enum_<Device>(module, "Device")
      .value("auto", Device::automatic)
      .value("cpu", Device::cpu)
      .value("cuda", Device::cuda)
      .value("reference", Device::reference);
  nb::enum_<Precision>(module, "Precision")
      .value("auto", Precision::automatic)
      .value("f32", Precision::f32)
      .value("bf16", Precision::bf16);
  nb::enum_<CachePrecision>(module, "CachePrecision")
      .value("auto", CachePrecision::automatic)
      .value("fp8", CachePrecision::fp8);
  nb::enum_<Quantization>(module, "Quantization")
      .value("none", Quantization::none)
      .value("fp8", Quantization::fp8)
      .value("int8", Quantization::int8)
      .value("int4", Quantization::int4);
  nb::enum_<Prefill>(module, "Prefill")
      .value("demand", Prefill::demand)
      .value("exit", Prefill::exit)
      .value("all", Prefill::all);
  nb::enum_<Reuse>(module, "Reuse")
      .value("off", Reuse::off)
      .value("prefix", Reuse::prefix)
      .value("full", Reuse::full)
      .value("splice", Reuse::splice);
  nb::enum_<Repair>(module, "Repair").value("on", Repair::on).value("off", Repair::off);
  nb::enum_<Speculation>(module, "Speculation")
      .value("on", Speculation::on)
      .value("off", Speculation::off)
      .value("always", Speculation::always);
  nb::enum_<Fallback>(module, "Fallback")
      .value("none", Fallback::none)
      .value("requested", Fallback::requested)
      .value("low_confidence", Fallback::low_confidence)
      .value("out_of_range", Fallback::out_of_range);
  nb::enum_<FinishReason>(module, "FinishReason")
      .value("stop", FinishReason::stop)
      .value("length", FinishReason::length)
      .value("cancelled", FinishReason::cancelled);
}

void bind_options(nb::module_& module) {
  nb::class_<WeightFormats>(module, "WeightFormats")
      .def_rw("dense", &WeightFormats::dense)
      .def_rw("experts", &WeightFormats::experts)
      .def_rw("group_size", &WeightFormats::group_size);
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("model", &EngineOptions::model)
      .def_rw("device", &EngineOptions::device)
      .def_rw("dtype", &EngineOptions::dtype)
      .def_rw("kv_dtype", &EngineOptions::kv_dtype)
      .def_rw("prefill", &EngineOptions::prefill)
      .def_rw("reuse", &EngineOptions::reuse)
      .def_rw("splice_seam", &EngineOptions::splice_seam)
      .def_rw("splice_tail", &EngineOptions::splice_tail)
      .def_rw("repair", &EngineOptions::repair)
      .def_rw("speculation", &EngineOptions::speculation)
      .def_rw("quantize", &EngineOptions::quantize)
      .def_rw("quantize_activations", &EngineOptions::quantize_activations)
      .def_rw("random_weights", &EngineOptions::random_weights)
      .def_rw("portable_kernels", &EngineOptions::portable_kernels)
      .def_rw("rope_scaling", &EngineOptions::rope_scaling)
      .def_rw("threads", &EngineOptions::threads)
      .def_rw("chunk_size", &EngineOptions::chunk_size)
      .def_rw("max_batch", &EngineOptions::max_batch)
      .def_rw("max_queue", &EngineOptions::max_queue)
      .def_rw("max_context", &EngineOptions::max_context)
      .def_rw("memory_bytes", &EngineOptions::memory_bytes)
      .def_rw("token_count", &EngineOptions::token_count)
      .def_rw("accept_pages", &EngineOptions::accept_pages)
      .def_rw("lora", &EngineOptions::lora)
      .def_rw("student", &EngineOptions::student)
      .def_rw("policy", &EngineOptions::policy)
      .def_rw("trace", &EngineOptions::trace)
      .def_rw("cache_dir", &EngineOptions::cache_dir)
      .def_rw("cache_dir_bytes", &EngineOptions::cache_dir_bytes);
}

void bind_request(nb::module_& module) {
  module.attr("MAX_TOP_LOGPROBS") = kMaxTopLogprobs;
  nb::class_<Sampling>(module, "Sampling")
      .def_rw("temperature", &Sampling::temperature)
      .def_rw("top_k", &Sampling::top_k)
      .def_rw("top_p", &Sampling::top_p)
      .def_rw("min_p", &Sampling::min_p)
      .def_rw("repetition_penalty", &Sampling::repetition_penalty)
      .def_rw("presence_penalty", &Sampling::presence_penalty)
      .def_rw("frequency_penalty", &Sampling::frequency_penalty)
      .def_rw("logit_bias", &Sampling::logit_bias)
      .def_rw("seed", &Sampling::seed);
  nb::class_<Request>(module, "Request")
      .def("__init__",
           [](Request* self, const Ids& ids) {
             new (self) Request{.prompt = std::vector<Token>(ids.data(), ids.data() + ids.size())};
           })
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("sampling", &Request::sampling)
      .def_rw("stop_tokens", &Request::stop_tokens)
      .def_rw("ignore_eos", &Request::ignore_eos)
      .def_rw("top_logprobs", &Request::top_logprobs)
      .def_rw("prompt_logprobs", &Request::prompt_logprobs)
      .def_rw("awaits_pages", &Request::awaits_pages)
      .def_rw("scored_tokens", &Request::scored_tokens)
      .def_rw("full_compute", &Request::full_compute)
      .def_rw("masked", &Request::masked)
      .def_rw("cache_salt", &Request::cache_salt);
}

void bind_update(nb::module_& module) {
  nb::class_<Alternative>(module, "Alternative")
      .def_ro("id", &Alternative::id)
      .def_ro("logprob", &Alternative::logprob);
  nb::class_<ScoredToken>(module, "ScoredToken")
      .def_ro("id", &ScoredToken::id)
      .def_ro("logprob", &ScoredToken::logprob)
      .def_ro("top", &ScoredToken::top);
  nb::class_<Usage>(module, "Usage")
      .def(nb::init<>())
      .def_ro("prompt_tokens", &Usage::prompt_tokens)
      .def_rw("completion_tokens", &Usage::completion_tokens)
      .def_ro("fallback", &Usage::fallback)
      .def_ro("cached_tokens", &Usage::cached_tokens)
      .def_ro("spliced_tokens", &Usage::spliced_tokens)
      .def_ro("cache_bytes", &Usage::cache_bytes)
      .def_ro("prefill_seconds", &Usage::prefill_seconds)
      .def_ro("drafted_tokens", &Usage::drafted_tokens)
      .def_ro("accepted_tokens", &Usage::accepted_tokens)
      .def_ro("decode_seconds", &Usage::decode_seconds);
  nb::class_<ReusedRange>(module, "ReusedRange")
      .def_ro("first", &ReusedRange::first)
      .def_ro("end", &ReusedRange::end)
      .def_ro("spliced", &ReusedRange::spliced);
  nb::class_<Update>(module, "Update")
      .def_ro("reused", &Update::reused)
      .def_ro("prefilled_tokens", &Update::prefilled_tokens)
      .def_ro("prompt_logprobs", &Update::prompt_logprobs)
      .def_ro("tokens", &Update::tokens)
      .def_ro("guesses", &Update::guesses)
      .def_ro("finish_reason", &Update::finish_reason)
      .def_ro("usage", &Update::usage);
}

void bind_bench(nb::module_& module) {
  nb::enum_<Workload>(module, "Workload")
      .value("lengths", Workload::lengths)
      .value("edit", Workload::edit)
      .value("trace", Workload::trace)
      .value("mixed", Workload::mixed)
      .value("clear", Workload::clear)
      .value("skipping", Workload::skipping);
  nb::class_<BenchOptions>(module, "BenchOptions")
      .def(nb::init<>())
      .def_rw("workload", &BenchOptions::workload)
      .def_rw("contexts", &BenchOptions::contexts)
      .def_rw("batches", &BenchOptions::batches)
      .def_rw("decode_tokens", &BenchOptions::decode_tokens)
      .def_rw("measure_up_to", &BenchOptions::measure_up_to)
      .def_rw("turns", &BenchOptions::turns)
      .def_rw("modes", &BenchOptions::modes)
      .def_rw("methods", &BenchOptions::methods)
      .def_rw("rounds", &BenchOptions::rounds);
  module.def("run_benchmark", &run_benchmark, WithoutGil());
}

Mask mask_from(const nb::bytes& bytes) {
  Mask words((bytes.size() + 3) / 4);
  std::copy_n(bytes.c_str(), bytes.size(), reinterpret_cast<char*>(words.data()));
  return words;
}

void bind_engine(nb::module_& module) {
  nb::class_<Generation>(module, "Generation")
      .def(
          "next",
          [](Generation& self, int64_t timeout_ms) {
            return self.next(std::chrono::milliseconds(timeout_ms));
          },
          WithoutGil())
      .def("allow",
           [](Generation& self, const nb::bytes& mask, const std::vector<nb::bytes>& after_guesses) {
             std::vector<Mask> later;
             std::ranges::transform(after_guesses, std::back_inserter(later), mask_from);
             self.allow(mask_from(mask), std::move(later));
           })
      .def(
          "missing",
          [](Generation& self, int64_t timeout_ms) {
            return self.missing(std::chrono::milliseconds(timeout_ms));
          },
          WithoutGil())
      .def("supply",
           [](Generation& self, int32_t first, const nb::bytes& pages) {
             const auto bytes = std::as_bytes(std::span(pages.c_str(), pages.size()));
             const nb::gil_scoped_release released;
             self.supply(first, bytes);
           })
      .def("stop_waiting", &Generation::stop_waiting)
      .def("finish_at", &Generation::finish_at)
      .def("cancel", &Generation::cancel);
  nb::class_<EngineInfo>(module, "EngineInfo")
      .def_ro("device", &EngineInfo::device)
      .def_ro("device_name", &EngineInfo::device_name)
      .def_ro("dtype", &EngineInfo::dtype)
      .def_ro("reuse", &EngineInfo::reuse)
      .def_ro("vocab_size", &EngineInfo::vocab_size)
      .def_ro("max_context", &EngineInfo::max_context)
      .def_ro("cache_capacity", &EngineInfo::cache_capacity)
      .def_ro("weight_bytes", &EngineInfo::weight_bytes)
      .def_ro("why_not_cuda", &EngineInfo::why_not_cuda)
      .def_ro("overlap", &EngineInfo::overlap)
      .def_ro("eos_tokens", &EngineInfo::eos_tokens);
  nb::class_<SkippingStats>(module, "SkippingStats")
      .def_ro("depths", &SkippingStats::depths)
      .def_ro("requested_fallbacks", &SkippingStats::requested_fallbacks)
      .def_ro("low_confidence_fallbacks", &SkippingStats::low_confidence_fallbacks)
      .def_ro("out_of_range_fallbacks", &SkippingStats::out_of_range_fallbacks)
      .def_ro("drifting", &SkippingStats::drifting);
  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("skipping", &EngineStats::skipping)
      .def_ro("running", &EngineStats::running)
      .def_ro("waiting", &EngineStats::waiting)
      .def_ro("cache_tokens", &EngineStats::cache_tokens)
      .def_ro("awaiting_repair", &EngineStats::awaiting_repair)
      .def_ro("missed_splice", &EngineStats::missed_splice)
      .def_ro("preemptions", &EngineStats::preemptions);
  nb::class_<EngineHandle>(module, "Engine")
      .def(nb::init<const EngineOptions&>(), WithoutGil())
      .def("submit", &EngineHandle::submit, nb::keep_alive<0, 1>())
      .def("info", &EngineHandle::info)
      .def("stats", &EngineHandle::stats)
      .def("close", &EngineHandle::close);
}

void bind_pages(nb::module_& module) {
  nb::class_<Positions>(module, "Positions")
      .def_ro("first", &Positions::first)
      .def_ro("end", &Positions::end);
  nb::class_<Pages>(module, "Pages")
      .def_ro("positions", &Pages::positions)
      .def_prop_ro("data", [](const Pages& self) { return nb::bytes(self.bytes.data(), self.bytes.size()); });
  nb::class_<Prefiller>(module, "Prefiller")
      .def(nb::init<const EngineOptions&>(), WithoutGil())
      .def_prop_ro("weight_bytes", &Prefiller::weight_bytes)
      .def("begin",
           [](Prefiller& self, const Ids& ids, int32_t first) {
             self.begin({ids.data(), ids.data() + ids.size()}, first);
           })
      .def("next", &Prefiller::next, WithoutGil());
}

void bind_cost(nb::module_& module) {
  nb::class_<Cost>(module, "Cost")
      .def_ro("cache_bytes", &Cost::cache_bytes)
      .def_ro("demand_flops", &Cost::demand_flops)
      .def_ro("exit_flops", &Cost::exit_flops)
      .def_ro("all_flops", &Cost::all_flops)
      .def_ro("decode_weight_bytes", &Cost::decode_weight_bytes)
      .def_ro("decode_cache_bytes", &Cost::decode_cache_bytes)
      .def_ro("weight_bytes", &Cost::weight_bytes)
      .def_ro("expert_bytes", &Cost::expert_bytes)
      .def_ro("active_expert_bytes", &Cost::active_expert_bytes)
      .def_ro("total_parameters", &Cost::total_parameters)
      .def_ro("active_parameters", &Cost::active_parameters);
  nb::class_<CostReport>(module, "CostReport")
      .def_ro("model", &CostReport::model)
      .def_ro("max_context", &CostReport::max_context)
      .def_ro("with_policy", &CostReport::with_policy)
      .def_ro("full_attention", &CostReport::full_attention);
  nb::class_<DeviceLimits>(module, "DeviceLimits")
      .def_ro("flops_per_second", &DeviceLimits::flops_per_second)
      .def_ro("bytes_per_second", &DeviceLimits::bytes_per_second);
  module.def("estimate_cost", &estimate_cost, WithoutGil());
  module.def("free_memory", &free_memory, WithoutGil());
  module.def("measure_limits", &measure_limits, WithoutGil());
}

void bind_checkpoints(nb::module_& module) {
  nb::class_<FamilyInfo>(module, "FamilyInfo")
      .def_ro("model_type", &FamilyInfo::model_type)
      .def_ro("models", &FamilyInfo::models);
  module.def("supported_families", &supported_families);
  module.def("gguf_settings", &gguf_settings, WithoutGil());
  module.def("preset_names", &preset_names);
  module.def("quantize_checkpoint", &quantize_checkpoint, WithoutGil());
  nb::enum_<PrunePattern>(module, "PrunePattern")
      .value("two_of_four", PrunePattern::two_of_four)
      .value("four_of_eight", PrunePattern::four_of_eight)
      .value("channel", PrunePattern::channel)
      .value("block", PrunePattern::block);
  nb::class_<PruneOptions>(module, "PruneOptions")
      .def(nb::init<>())
      .def_rw("pattern", &PruneOptions::pattern)
      .def_rw("sparsity", &PruneOptions::sparsity)
      .def_rw("int4", &PruneOptions::int4)
      .def_rw("dense", &PruneOptions::dense);
  module.def("prune_checkpoint", &prune_checkpoint, WithoutGil());
}

}  // namespace
}  // namespace hysparse

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // daemon threads may hold objects at exit
  nanobind::register_exception_translator(hysparse::translate_error);
  hysparse::bind_enumerations(module);
  hysparse::bind_options(module);
  hysparse::bind_request(module);
  hysparse::bind_update(module);
  hysparse::bind_engine(module);
  hysparse::bind_pages(module);
  hysparse::bind_attention(module);
  hysparse::bind_cost(module);
  hysparse::bind_calibration(module);
  hysparse::bind_bench(module);
  hysparse::bind_checkpoints(module);
}
