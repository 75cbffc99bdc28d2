#pragma once

#include <concepts>
#include <string_view>
#include <type_traits>
#include <utility>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm::detail {

/// A string, as an argument. It owns nothing. A `std::string_view` would also accept
/// `{"kv", "scratch"}`, as the two ends of one string.
class OneString {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::convertible_to<std::string_view> Text>
    requires(!std::same_as<std::remove_cvref_t<Text>, OneString>)
  OneString(Text&& text) : text_(std::forward<Text>(text)) {}
  operator std::string_view() const noexcept { return text_; }
  // NOLINTEND(google-explicit-constructor)

 private:
  std::string_view text_;
};

}  // namespace vmm::detail
