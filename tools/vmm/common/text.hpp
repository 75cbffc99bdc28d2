#pragma once

// Names and paths come from users, and must not be able to steer a terminal or forge a line.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <string>
#include <string_view>

#include "common/system.hpp"
#include "vmm/detail/base/json.hpp"

namespace vmm::run {

/// Whether one character of UTF-8 is below U+0020, or from U+007F to U+009F.
constexpr bool is_control(std::string_view character) {
  const auto lead = static_cast<unsigned char>(character.front());
  const auto last = static_cast<unsigned char>(character.back());
  return lead < 0x20 || lead == 0x7f || (lead == 0xc2 && last < 0xa0);
}

/// The bytes of control characters, and those that are not UTF-8, become escapes such as `\x1b`.
/// The result ends before the first character that would make it longer than `max_size`.
inline std::string printable(std::string_view text, std::size_t max_size = std::string::npos) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    const std::size_t length = detail::utf8_length(text);
    const bool is_plain = length != 0 && !is_control(text.substr(0, length));
    const auto byte = static_cast<unsigned char>(text.front());
    const std::string next = is_plain
                                 ? std::string{text.substr(0, length)}
                                 : std::string{'\\', 'x', digits[byte / 16U], digits[byte % 16U]};
    if (next.size() > max_size - result.size()) break;
    result += next;
    text.remove_prefix(is_plain ? length : 1);
  }
  return result;
}

/// On the standard error of the program that runs under vmm.
inline void warn(const std::string& message) {
  std::fprintf(stderr, "vmm run: %s\n", printable(message).c_str());
}

/// Of UTF-8.
inline std::size_t count_characters(std::string_view text) {
  const auto starts_one = [](unsigned char byte) { return (byte & 0xc0U) != 0x80; };
  return static_cast<std::size_t>(std::ranges::count_if(text, starts_one));
}

/// Such as "007" for 7 and 3.
inline std::string padded_number(long number, std::size_t digits) {
  const std::string text = std::to_string(number);
  return std::string(digits - std::min(digits, text.size()), '0') + text;
}

/// Such as "1.250". Unlike `printf`, it does not follow the program's locale.
inline std::string seconds_text(Duration duration) {
  const long milliseconds = std::max(duration, Duration{}) / std::chrono::milliseconds{1};
  return std::to_string(milliseconds / 1000) + '.' + padded_number(milliseconds % 1000, 3);
}

}  // namespace vmm::run
