// The number formats of GGUF tensors.
#pragma once

#include <string_view>

#include "base/matrix.h"
#include "checkpoint/stored_tensor.h"

namespace hysparse::gguf {

struct Block;

struct BlockType {
  uint32_t id = 0;
  std::string_view name;
  int size = 1;  // elements in a block
  int bytes = 0;
  MatrixFormat format;
  void (*unpack)(const uint8_t* bytes, const Block& block) = nullptr;  // null for floats
  std::string_view nearest;                                            // if it is not supported, one that is
};

// Null if the id is unknown.
const BlockType* find_type(uint32_t id);

// Refuses a type that is not supported.
const BlockType& supported_type(const StoredTensor& tensor);

// Its elements from `first` on, which is at the start of a row.
Matrix read_rows(const StoredTensor& tensor, int64_t first, MatrixShape shape);

}  // namespace hysparse::gguf
