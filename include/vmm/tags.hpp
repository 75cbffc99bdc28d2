#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/base/one_string.hpp"

namespace vmm {

namespace detail {

/// Matches `{"kv", "scratch"}`, which a `std::string_view` would take for the two ends of one
/// string.
struct TwoTags {
  TwoTags(const char* first, const char* second);
};

inline std::string quoted_tag(std::string_view name) { return "tag \"" + std::string(name) + '"'; }

}  // namespace detail

/// The tag of buffers that were given none.
inline constexpr std::string_view default_tag = "default";

/// One tag, as an argument: any string, but not a list such as `{"kv", "scratch"}`. It owns
/// nothing.
using TagName = detail::OneString;

/// Which tags a call is about: `"kv"`, `{"weights", "kv"}`, a vector of names, or `Tags::all()`.
/// An empty list names none.
class Tags {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::convertible_to<std::string_view> Name>
  Tags(const Name& name) : Tags{std::string_view{name}} {}
  Tags(std::initializer_list<std::string_view> names) : names_(names.begin(), names.end()) {}
  Tags(std::vector<std::string> names) : names_(std::move(names)) {}
  Tags(std::initializer_list<detail::TwoTags>) = delete;
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] static Tags all() {
    Tags tags{std::vector<std::string>{}};
    tags.all_ = true;
    return tags;
  }

  [[nodiscard]] bool is_all() const noexcept { return all_; }
  /// Empty for `all()`.
  [[nodiscard]] const std::vector<std::string>& names() const noexcept { return names_; }

  [[nodiscard]] bool contains(TagName name) const noexcept {
    for (const std::string& own : names_) {
      if (own == std::string_view{name}) return true;
    }
    return all_;
  }

 private:
  std::vector<std::string> names_;
  bool all_ = false;
};

}  // namespace vmm
