#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "vmm/device.hpp"
#include "vmm/error.hpp"

/// `CHECK_REFUSED(call, Cause::invalid_argument, "part of the message")`
#define CHECK_REFUSED(call, ...) \
  CHECK_THROWS_MATCHES(call, ::vmm::Error, (::vmm::test::ErrorIs{__VA_ARGS__}))

/// `CHECK_OUT_OF(call, Resource::quota)`, with part of the message if wanted.
#define CHECK_OUT_OF(call, ...) CHECK_REFUSED(call, __VA_ARGS__)

/// For text that must be empty, and is worth reading if it is not.
#define CHECK_BLANK(text) CHECK_THAT(text, ::Catch::Matchers::Equals(""))

template <>
struct Catch::StringMaker<vmm::Error> {
  static std::string convert(const vmm::Error& error) { return error.what(); }
};

namespace vmm::test {

class ErrorIs final : public Catch::Matchers::MatcherBase<Error> {
 public:
  explicit ErrorIs(Cause cause, const char* text = "") : cause_(cause), text_(text) {}
  explicit ErrorIs(Resource resource, const char* text = "") : resource_(resource), text_(text) {}

  bool match(const Error& error) const override {
    const auto* shortage = dynamic_cast<const OutOfMemory*>(&error);
    return error.cause() == cause_ && std::string{error.what()}.find(text_) != std::string::npos &&
           (!resource_ || (shortage != nullptr && shortage->resource() == *resource_));
  }

  std::string describe() const override {
    return (resource_ ? std::string{"is out of "} + name_of(*resource_)
                      : "has cause " + std::to_string(static_cast<int>(cause_))) +
           " and says \"" + text_ + '"';
  }

 private:
  Cause cause_ = Cause::out_of_memory;
  std::optional<Resource> resource_;
  const char* text_;
};

/// Collects what a device made with `options()` reports to its handler, from any thread.
class Reports {
 public:
  [[nodiscard]] DeviceOptions options() const {
    return {.on_error = [log = log_](const std::exception& error) {
      const std::lock_guard lock{log->mutex};
      log->messages.emplace_back(error.what());
    }};
  }

  [[nodiscard]] std::vector<std::string> messages() const {
    const std::lock_guard lock{log_->mutex};
    return log_->messages;
  }

 private:
  struct Log {
    std::mutex mutex;
    std::vector<std::string> messages;
  };

  std::shared_ptr<Log> log_ = std::make_shared<Log>();
};

}  // namespace vmm::test
