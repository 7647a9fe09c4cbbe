#pragma once

#include "hysparse/error.h"

namespace hysparse {

// A back end that queues its operations on a stream.
class HYSPARSE_API Streamed {
 public:
  virtual ~Streamed() = default;

  // Takes the caller's stream in place of its own, before any operation.
  virtual void borrow_stream(void* stream) = 0;
};

}  // namespace hysparse
