#pragma once

#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>
#include <utility>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm::detail {

/// A string, as an argument. It takes what a `std::string_view` does, except for two pointers, so
/// that `{"kv", "scratch"}` does not compile. It owns nothing.
class OneString {
 public:
  OneString() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::convertible_to<std::string_view> Text>
    requires(!std::same_as<std::remove_cvref_t<Text>, OneString>)
  OneString(Text&& text) : text_(std::forward<Text>(text)) {}
  operator std::string_view() const noexcept { return text_; }
  // NOLINTEND(google-explicit-constructor)
  OneString(const char* data, std::size_t size) noexcept : text_(data, size) {}
  template <class Iterator>
    requires std::is_class_v<Iterator>
  OneString(Iterator first, Iterator last) : text_(first, last) {}

 private:
  std::string_view text_;
};

}  // namespace vmm::detail
