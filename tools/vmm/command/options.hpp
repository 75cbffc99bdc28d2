#pragma once

// The options of `vmm run`.

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <string>
#include <string_view>

#include "command/commands.hpp"
#include "common/settings.hpp"
#include "common/status.hpp"
#include "vmm/parse_duration.hpp"

namespace vmm::run {

inline Duration parse_duration(std::string_view text) {
  const auto seconds = vmm::parse_duration(text);
  return seconds < forever ? std::chrono::duration_cast<Duration>(seconds) : forever;
}

inline int parse_integer(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || end != text.end()) {
    throw std::invalid_argument{'"' + std::string{text} + "\" is not a whole number"};
  }
  return number;
}

/// Such a name can be printed, and put in JSON, as it is.
inline bool is_name(std::string_view text) {
  try {
    const std::u32string characters =
        std::filesystem::path{std::u8string{text.begin(), text.end()}}.u32string();
    const auto is_control = [](char32_t c) { return c < 0x20 || (c >= 0x7f && c < 0xa0); };
    return !text.empty() && text.size() <= Name::max_size &&
           std::ranges::none_of(characters, is_control);
  } catch (const std::filesystem::filesystem_error&) {
    return false;  // It is not UTF-8.
  }
}

inline std::string parse_name(const std::string& text) {
  if (is_name(text)) return text;
  throw std::invalid_argument{"a name is 1 to " + std::to_string(Name::max_size) +
                              " bytes of UTF-8, with no control characters"};
}

inline std::string parse_directory(const std::string& text) {
  const std::filesystem::path directory{text.starts_with("~/") ? variable("HOME") + text.substr(1)
                                                               : text};
  checked(::access((directory / ".").c_str(), W_OK | X_OK), "cannot write to \"" + text + '"');
  return std::filesystem::canonical(directory);
}

inline void set_option(Settings& settings, std::string_view option, const std::string& value) {
  if (option == "--name") {
    settings.name = parse_name(value);
  } else if (option == "--idle") {
    settings.idle = parse_duration(value);
  } else if (option == "--limit") {
    settings.limit = parse_size(value);
  } else if (option == "--priority") {
    settings.priority = parse_integer(value);
  } else if (option == "--minimum-stay") {
    settings.minimum_stay = parse_duration(value);
  } else if (option == "--timeout") {
    settings.timeout = parse_duration(value);
  } else if (option == "--max-host") {
    settings.max_host = parse_size(value);
  } else if (option == "--spill") {
    settings.spill = parse_directory(value);
  } else {
    throw std::invalid_argument{"there is no such option"};
  }
}

/// Takes the options off the front of `arguments`, which leaves the program and its own.
inline Settings take_options(Arguments& arguments) {
  const auto take = [&] { return std::string{std::exchange(arguments, arguments.subspan(1))[0]}; };
  Settings settings;
  while (!arguments.empty() && arguments[0][0] == '-') {
    const std::string word = take();
    if (word == "--") break;
    const std::size_t equals = word.find('=');
    const std::string option = word.substr(0, equals);
    if (equals == std::string::npos && arguments.empty())
      throw UsageError{option + " needs a value"};
    try {
      set_option(settings, option, equals != std::string::npos ? word.substr(equals + 1) : take());
    } catch (const std::exception& error) {
      throw UsageError{option + ": " + error.what()};
    }
  }
  if (arguments.empty()) throw UsageError{"run needs a program"};
  if (settings.name.empty()) {
    const std::string file = std::filesystem::path{arguments[0]}.filename();
    settings.name = is_name(file) ? file : "program";
  }
  return settings;
}

}  // namespace vmm::run
