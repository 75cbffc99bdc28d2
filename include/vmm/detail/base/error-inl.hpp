#pragma once

#include <cerrno>
#include <cstddef>
#include <exception>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "vmm/detail/base/inline.hpp"
#include "vmm/error.hpp"  // NOLINT(misc-header-include-cycle)

namespace vmm::detail {

VMM_INLINE void add_context(Error& error, const std::string& context) {
  error.message_ = std::make_shared<const std::string>(context + ": " + *error.message_);
}

class Failure final : public std::exception, public Error {
 public:
  Failure(Cause cause, std::string message, int code) : Error(cause, std::move(message), code) {}
  [[nodiscard]] const char* what() const noexcept override { return Error::what(); }
};

VMM_INLINE void fail(Cause cause, std::string message, int code) {
  throw Failure(cause, std::move(message), code);
}

[[gnu::noinline]] VMM_INLINE void fail(Cause cause, const char* message) {
  fail(cause, std::string(message));
}

VMM_INLINE void fail_system(int code, const std::string& operation, std::size_t bytes,
                            Resource memory) {
  const std::string text = operation + " (" + std::generic_category().message(code) + ")";
  switch (code) {
    case ENOMEM: throw OutOfMemory(memory, text, bytes, 0, code);
    case EMFILE:
    case ENFILE: throw OutOfMemory(Resource::file_descriptors, text, bytes, 0, code);
    default: fail(Cause::system, text, code);
  }
}

}  // namespace vmm::detail
