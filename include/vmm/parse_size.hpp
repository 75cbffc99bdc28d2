#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

#include "vmm/detail/base/one_string.hpp"
#include "vmm/error.hpp"
#include "vmm/size.hpp"

namespace vmm {
namespace detail {

constexpr std::string_view without_blanks(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

/// The bytes in one `unit`, or 0 if there is no such unit.
inline std::size_t bytes_in(std::string unit) {
  for (char& c : unit) c = (c >= 'A' && c <= 'Z') ? static_cast<char>(c - 'A' + 'a') : c;
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view{"kmgtp"}.find(unit.front());
  const std::string_view rest = std::string_view{unit}.substr(1);
  if (power == std::string_view::npos) return 0;
  if (!rest.empty() && rest != "b" && rest != "i" && rest != "ib") return 0;
  std::size_t bytes = 1;
  for (std::size_t i = 0; i <= power; ++i) bytes *= rest == "b" ? 1000U : 1024U;
  return bytes;
}

}  // namespace detail

/// Reads a size such as "4096", "8g", "512MiB" or "1.5 GB", in any letter case. KB, MB, GB, TB and
/// PB are powers of 1000; K, Ki, KiB and so on are powers of 1024. Part of a byte is dropped.
[[nodiscard]] inline std::size_t parse_size(detail::OneString size) {
  const std::string_view text = size;
  const auto refuse = [&](const char* reason) {
    detail::fail(Cause::invalid_argument, "\"" + std::string(text) + "\" is not a size: " + reason);
  };
  std::string_view rest = detail::without_blanks(text);
  const auto take_digits = [&] {
    const std::string_view digits = rest.substr(0, rest.find_first_not_of("0123456789"));
    if (digits.empty()) refuse("it needs a number such as 8 or 1.5, then a unit such as GiB");
    rest.remove_prefix(digits.size());
    return digits;
  };
  const std::string_view whole = take_digits();
  std::string_view fraction;
  if (rest.starts_with('.')) {
    rest.remove_prefix(1);
    fraction = take_digits();
  }
  const std::size_t unit = detail::bytes_in(std::string(detail::without_blanks(rest)));
  if (unit == 0) refuse("the unit must be B, or K, M, G, T or P with B or iB after it if you like");
  if (unit == 1 && !fraction.empty()) refuse("a number of bytes must be whole");

  const auto scaled = [&](char digit) { return static_cast<std::size_t>(digit - '0') * unit; };
  std::size_t part = 0;
  for (; !fraction.empty(); fraction.remove_suffix(1)) part = (part + scaled(fraction.back())) / 10;
  std::size_t bytes = 0;
  for (const char digit : whole) {
    if (bytes > (unlimited - scaled(digit)) / 10) refuse("it is too large");
    bytes = bytes * 10 + scaled(digit);
  }
  if (part > unlimited - bytes) refuse("it is too large");
  return bytes + part;
}

}  // namespace vmm
