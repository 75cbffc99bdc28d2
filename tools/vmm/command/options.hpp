#pragma once

// How the subcommands read their options, and the kinds of values that those have.

#include <unistd.h>

#include <charconv>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "command/commands.hpp"
#include "common/event_log.hpp"
#include "common/status.hpp"
#include "common/text.hpp"
#include "vmm/parse_duration.hpp"
#include "vmm/parse_size.hpp"

namespace vmm::run {

inline Duration parse_duration(std::string_view text) try {
  if (text == "never") return forever;
  const auto seconds = vmm::parse_duration(text);
  return seconds < forever ? std::chrono::duration_cast<Duration>(seconds) : forever;
} catch (const Error& error) {
  throw std::invalid_argument{error.what() + std::string{". It can also be never"}};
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

inline std::size_t parse_overflow(const std::string& text) {
  const std::size_t bytes = text == "none" ? 0 : parse_size(text);
  const auto of_host = static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES) * ::getpagesize());
  if (bytes <= of_host) return bytes;
  throw std::invalid_argument{"this machine has only " + format_size(of_host) + " of host memory"};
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

/// The options of one subcommand. A value follows its option, or is joined to it by `=`.
struct Options {
  /// Each function takes the option's value, and throws if that is wrong.
  std::map<std::string, std::function<void(const std::string&)>> values = {};
  std::map<std::string, bool*> flags = {};

  /// Stops at the first other word, or after `--`. Returns whether it was the latter.
  bool take_from_front(Arguments& arguments) const {
    while (!arguments.empty() && arguments[0][0] == '-') {
      const std::string word = take_word(arguments);
      if (word == "--") return true;
      take_option(word, arguments);
    }
    return false;
  }

  /// Returns the other words. After `--`, they may look like options.
  [[nodiscard]] std::vector<std::string> take_from_anywhere(Arguments arguments) const {
    std::vector<std::string> others;
    while (!take_from_front(arguments) && !arguments.empty())
      others.push_back(take_word(arguments));
    others.insert(others.end(), arguments.begin(), arguments.end());
    return others;
  }

 private:
  static std::string take_word(Arguments& arguments) {
    return std::exchange(arguments, arguments.subspan(1))[0];
  }

  void take_option(const std::string& word, Arguments& rest) const {
    const std::size_t equals = word.find('=');
    const bool is_joined = equals != std::string::npos;
    const std::string option = word.substr(0, equals);
    if (flags.contains(option)) {
      if (is_joined) throw UsageError{option + " takes no value"};
      *flags.at(option) = true;
      return;
    }
    if (!values.contains(option)) throw UsageError{option + ": there is no such option"};
    if (!is_joined && rest.empty()) throw UsageError{option + " needs a value"};
    try {
      values.at(option)(is_joined ? word.substr(equals + 1) : take_word(rest));
    } catch (const std::exception& error) {
      throw UsageError{option + ": " + error.what()};
    }
  }
};

/// For `Options::values`: it parses the value into `place`.
template <class Place, class Parse>
auto store_in(Place& place, Parse parse) {
  return [&place, parse](const std::string& text) { place = parse(text); };
}

}  // namespace vmm::run
