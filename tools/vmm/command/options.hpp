#pragma once

// The options of `vmm run`.

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "command/commands.hpp"
#include "common/event_log.hpp"
#include "common/settings.hpp"
#include "common/status.hpp"
#include "common/text.hpp"

namespace vmm::run {

/// Such as "30s", "1.5m", "200ms" or "never". A bare number is seconds.
inline Duration parse_duration(std::string_view text) {
  if (text == "never") return forever;
  const std::map<std::string_view, double> units{
      {"ms", 1e-3}, {"", 1}, {"s", 1}, {"m", 60}, {"h", 3600}};
  double number = -1;
  const char* end = std::from_chars(text.begin(), text.end(), number).ptr;
  const auto unit = units.find({end, text.end()});
  if (!(number >= 0) || unit == units.end()) {
    throw std::invalid_argument{'"' + std::string{text} + "\" is not a time, such as 30s, 5m or never"};
  }
  const std::chrono::duration<double> seconds{number * unit->second};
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

inline std::size_t parse_limit(const std::string& text) {
  return text == "none" ? unlimited : parse_size(text);
}

inline bool is_name(std::string_view text) {
  return !text.empty() && printable(text, Name::max_size) == text;
}

inline std::string parse_name(const std::string& text) {
  if (is_name(text)) return text;
  throw std::invalid_argument{"a name is 1 to " + std::to_string(Name::max_size) +
                              " bytes of UTF-8, with no control characters"};
}

/// A shell leaves the `~` of `--option=~/path` as it is.
inline std::filesystem::path parse_path(const std::string& text) {
  return text.starts_with("~/") ? variable("HOME") + text.substr(1) : text;
}

/// It makes the file, so that a wrong path is noticed before the program starts.
inline std::string parse_log(const std::string& text) {
  if (text == log_to_standard_error) return text;
  const std::filesystem::path file = parse_path(text);
  if (std::filesystem::exists(file) && !std::filesystem::is_regular_file(file)) {
    throw std::invalid_argument{'"' + text + "\" is not a regular file. For standard error say -"};
  }
  open_log(file);
  return std::filesystem::canonical(file);
}

inline std::string parse_directory(const std::string& text) {
  const std::filesystem::path directory = parse_path(text);
  checked(::access((directory / ".").c_str(), W_OK | X_OK), "cannot write to \"" + text + '"');
  return std::filesystem::canonical(directory);
}

inline void set_option(Settings& settings, std::string_view option, const std::string& value) {
  if (option == "--name") {
    settings.name = parse_name(value);
  } else if (option == "--idle") {
    settings.idle = parse_duration(value);
  } else if (option == "--deep-idle") {
    settings.deep_idle = parse_duration(value);
  } else if (option == "--log") {
    settings.log = parse_log(value);
  } else if (option == "--limit") {
    settings.limit = parse_limit(value);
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
