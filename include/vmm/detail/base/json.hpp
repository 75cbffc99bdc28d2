#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace vmm::detail {

/// The length of the well-formed UTF-8 sequence that `text` starts with, or 0.
constexpr std::size_t utf8_length(std::string_view text) {
  const auto byte = [&](std::size_t i) -> unsigned {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : 0;
  };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  // The second byte rules out overlong forms, surrogates and values past U+10FFFF.
  const unsigned low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  const unsigned high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  if (byte(1) < low || byte(1) > high) return 0;
  const std::size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  for (std::size_t i = 2; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return 0;
  }
  return length;
}

/// `text` as a JSON string. A byte that is not UTF-8 becomes U+FFFD.
inline std::string json_string(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string json = "\"";
  while (!text.empty()) {
    const std::size_t length = utf8_length(text);
    const auto lead = static_cast<unsigned char>(text.front());
    if (length == 0) {
      json += "\\ufffd";
    } else if (lead < 0x20) {
      json += {'\\', 'u', '0', '0', digits[lead / 16U], digits[lead % 16U]};
    } else {
      if (lead == '"' || lead == '\\') json += '\\';
      json += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return json + '"';
}

/// Builds a JSON object or array from members that are JSON already.
class JsonList {
 public:
  JsonList& add(std::string_view json) {
    if (!text_.empty()) text_ += ',';
    text_ += json;
    return *this;
  }
  JsonList& add(std::string_view key, std::string_view json) {
    return add(json_string(key) + ':' + std::string(json));
  }
  JsonList& add(std::string_view key, std::size_t number) {
    return add(key, std::to_string(number));
  }

  [[nodiscard]] std::string object() const { return '{' + text_ + '}'; }
  [[nodiscard]] std::string array() const { return '[' + text_ + ']'; }

 private:
  std::string text_;
};

}  // namespace vmm::detail
