#pragma once

// Each fuzz target has an entry point of its own name, so that all can be checked as one
// translation unit. The linker makes it `LLVMFuzzerTestOneInput`.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>

namespace vmm::fuzz {

/// The fuzzer's bytes, taken from the front. Past their end they are zeros.
class Input {
 public:
  Input(const std::uint8_t* data, std::size_t size) : rest_(std::as_bytes(std::span{data, size})) {}

  /// Fewer at the end.
  std::span<const std::byte> take_bytes(std::size_t most) {
    const auto taken = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }

  template <class T>
  T take() {
    T value{};
    std::ranges::copy(take_bytes(sizeof value), reinterpret_cast<std::byte*>(&value));
    return value;
  }

  [[nodiscard]] std::span<const std::byte> rest() const { return rest_; }

 private:
  std::span<const std::byte> rest_;
};

inline void ensure(bool holds, const char* property) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "It is not true that %s\n", property));
  std::abort();
}

}  // namespace vmm::fuzz
