// Tensors cross as addresses, so that nothing here depends on PyTorch.
#include "attention.h"

#include "hysparse/attention.h"

namespace hysparse {
namespace {

template <typename T = void>
T* at_address(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <typename T>
void def_address(nanobind::class_<AttentionCall>& type, const char* name, T* AttentionCall::*field) {
  type.def_prop_rw(
      name, [field](const AttentionCall& call) { return reinterpret_cast<uintptr_t>(call.*field); },
      [field](AttentionCall& call, uintptr_t address) { call.*field = at_address<T>(address); });
}

}  // namespace

void bind_attention(nanobind::module_& module) {
  nanobind::class_<AttentionCall> call(module, "AttentionCall");
  call.def(nanobind::init<>())
      .def_rw("batch", &AttentionCall::batch)
      .def_rw("rows", &AttentionCall::rows)
      .def_rw("length", &AttentionCall::length)
      .def_rw("heads", &AttentionCall::heads)
      .def_rw("kv_heads", &AttentionCall::kv_heads)
      .def_rw("key_dim", &AttentionCall::key_dim)
      .def_rw("value_dim", &AttentionCall::value_dim)
      .def_rw("scale", &AttentionCall::scale)
      .def_rw("window", &AttentionCall::window)
      .def_rw("capacity", &AttentionCall::capacity)
      .def_rw("top_k", &AttentionCall::top_k)
      .def_rw("block", &AttentionCall::block);
  def_address(call, "queries", &AttentionCall::queries);
  def_address(call, "keys", &AttentionCall::keys);
  def_address(call, "values", &AttentionCall::values);
  def_address(call, "output", &AttentionCall::output);
  def_address(call, "sinks", &AttentionCall::sinks);
  def_address(call, "slots", &AttentionCall::slots);
  def_address(call, "selected", &AttentionCall::selected);
  def_address(call, "counts", &AttentionCall::counts);

  nanobind::class_<AttentionKernels>(module, "AttentionKernels")
      .def("__init__",
           [](AttentionKernels* self, Device device, Precision precision, int threads, uintptr_t stream) {
             new (self) AttentionKernels(device, precision, threads, at_address(stream));
           })
      .def("run", &AttentionKernels::run, nanobind::call_guard<nanobind::gil_scoped_release>());
}

}  // namespace hysparse
