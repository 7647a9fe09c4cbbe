#pragma once

#include <stdexcept>
#include <string>

#define HYSPARSE_API __attribute__((visibility("default")))

namespace hysparse {

enum class ErrorKind {
  invalid_argument,  // an option or a request that cannot be honoured
  checkpoint,        // a broken, impossible or unsupported model
  context_length,    // a prompt longer than the context
  out_of_memory,
  queue_full,
  device,  // a back end is missing or failed
};

// Every failure of the library. The message is one line that names the cause.
class HYSPARSE_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace hysparse
