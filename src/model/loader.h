#pragma once

#include <map>
#include <string>

#include "model/weights.h"

namespace hysparse {

// Loads tensors by name, once each, and gives them to `owner`. One that the plan does not have gives null.
class Loader {
 public:
  Loader(Backend& backend, const Plan& plan, const Checkpoint* checkpoint, const WeightFormats& formats,
         ModelPart part, ModelWeights& owner);

  void check_room() const;

  template <typename T>
  const T* put(const std::vector<T>& values) {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    const Buffer buffer = backend_.allocate(bytes);
    backend_.upload(buffer.get(), values.data(), bytes);
    return reinterpret_cast<const T*>(own(buffer, bytes));
  }
  const Weight* put(const Matrix& matrix);

  const float* vector(const std::string& name);
  // With `lower`, the rows of both tensors. Whatever would need Extras is widened to floats.
  const Weight* matrix(const std::string& name, WeightUse use = WeightUse::product,
                       const std::string& lower = "");
  // For Pass::linear alone, since it may have Extras.
  const Weight* linear(const std::string& name);
  bool needs_extras(const std::string& name) const;
  Projection projection(const std::string& name);
  Junction junction(const std::string& prefix, JunctionNames names);

 private:
  const TensorSpec* find(const std::string& name) const;
  bool merges_into_bf16(const TensorSpec& tensor) const;
  Matrix formatted(const TensorSpec& tensor, Matrix stored, WeightUse use) const;
  const Weight* keep(const std::string& name, const std::shared_ptr<const Weight>& weight);
  int64_t expected_bytes(const WeightFormats& formats) const;

  template <typename T>
  const T* own(const std::shared_ptr<T>& object, int64_t bytes) {
    owner_.owned.push_back(object);
    owner_.bytes += bytes;
    return object.get();
  }

  Backend& backend_;
  const Checkpoint* checkpoint_;
  WeightFormats formats_;
  ModelWeights& owner_;
  std::map<std::string, TensorSpec> tensors_;  // of the part
  std::map<std::string, const Weight*> matrices_;
};

}  // namespace hysparse
