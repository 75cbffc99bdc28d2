#pragma once

#include <cerrno>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <new>
#include <string>
#include <system_error>
#include <utility>

#include "vmm/size.hpp"

namespace vmm {

/// Why a call failed, for programs that act on the cause.
enum class Cause {
  invalid_argument,  ///< The request could never succeed.
  invalid_state,     ///< Not now: the tag is paused or frozen, a stream is capturing, ...
  out_of_memory,     ///< Thrown as `OutOfMemory`.
  unavailable,       ///< There is no such driver, device or feature.
  damaged,           ///< Stored or received bytes are not what was written.
  driver,            ///< `Error::code()` is the vendor's.
  system,            ///< `Error::code()` is an `errno`.
  timed_out,         ///< A wait ended at the caller's timeout.
};

class Error;

namespace detail {
/// Puts `context` before the message, for a caller that rethrows.
void add_context(Error& error, const std::string& context);
}  // namespace detail

/// Catches every failure of the library. The message names the operation, the vendor's code and
/// the sizes.
///
/// All that is thrown is a `std::exception` too. This class is not, because `OutOfMemory` would
/// then have that base twice, and `catch (const std::exception&)` would miss it.
class Error {
 public:
  [[nodiscard]] const char* what() const noexcept { return message_->c_str(); }
  [[nodiscard]] Cause cause() const noexcept { return cause_; }
  /// The vendor's code or `errno`; 0 if the library itself refused.
  [[nodiscard]] int code() const noexcept { return code_; }

  Error(const Error&) = default;
  Error& operator=(const Error&) = default;
  virtual ~Error() = default;

 protected:
  Error(Cause cause, std::string message, int code)
      : message_(std::make_shared<const std::string>(std::move(message))),
        cause_(cause),
        code_(code) {}

 private:
  friend void detail::add_context(Error& error, const std::string& context);

  std::shared_ptr<const std::string> message_;  // Shared, so that copies cannot throw.
  Cause cause_;
  int code_;
};

/// What can run out.
enum class Resource { device, host, address_space, quota, file_descriptors, disk };

[[nodiscard]] constexpr const char* name_of(Resource resource) noexcept {
  switch (resource) {
    case Resource::device: return "device memory";
    case Resource::host: return "host memory";
    case Resource::address_space: return "address space";
    case Resource::quota: return "quota";
    case Resource::file_descriptors: return "file descriptors";
    case Resource::disk: return "disk space";
  }
  return "an unknown resource";
}

/// Something ran out. The call changed nothing, and can be tried again.
class OutOfMemory : public std::bad_alloc, public Error {
 public:
  OutOfMemory(Resource resource, const std::string& operation, std::size_t requested,
              std::size_t available, int code = 0)
      : Error(Cause::out_of_memory,
              operation + ": out of " + name_of(resource) + " (" + format_size(requested) +
                  " asked for, " + format_size(available) + " free)",
              code),
        resource_(resource),
        requested_(requested),
        available_(available) {}

  [[nodiscard]] const char* what() const noexcept override { return Error::what(); }
  [[nodiscard]] Resource resource() const noexcept { return resource_; }
  [[nodiscard]] std::size_t requested() const noexcept { return requested_; }
  /// Free bytes at the time; 0 where the system does not say.
  [[nodiscard]] std::size_t available() const noexcept { return available_; }

 private:
  Resource resource_;
  std::size_t requested_;
  std::size_t available_;
};

/// Receives the failures of destructors and background work, which cannot throw. It runs on the
/// thread that met the failure, under no lock, but perhaps in the middle of a call. So it can read
/// counters, but must not allocate, free, pause or resume in what that call is changing.
using ErrorHandler = std::function<void(const std::exception&)>;

namespace detail {

[[noreturn]] void fail(Cause cause, std::string message, int code = 0);
/// Builds no string in the caller, so that a check stays small enough to be inlined.
[[noreturn]] void fail(Cause cause, const char* message);
/// Throws for a failed system call that was about `bytes` bytes. `memory` is what ENOMEM means.
[[noreturn]] void fail_system(int code, const std::string& operation, std::size_t bytes = 0,
                              Resource memory = Resource::host);

/// Returns `call()`, and puts `context` before the message of its error.
template <class Call>
auto with_context(const std::string& context, Call call) try {
  return call();
} catch (Error& error) {
  add_context(error, context);
  throw;
}

}  // namespace detail
}  // namespace vmm

#ifndef VMM_COMPILED
#include "vmm/detail/base/error-inl.hpp"
#endif
