#pragma once

#include <chrono>
#include <map>
#include <string>
#include <string_view>

#include "vmm/detail/base/one_string.hpp"
#include "vmm/error.hpp"
#include "vmm/parse_size.hpp"

namespace vmm {

/// Reads a time such as "30s", "1.5 min" or "200ms". The units are us, ms, s, m, min, h and d, and
/// a bare number is seconds.
[[nodiscard]] inline std::chrono::duration<double> parse_duration(detail::OneString time) {
  const std::map<std::string_view, double> seconds_in{{"us", 1e-6}, {"ms", 1e-3}, {"", 1},
                                                      {"s", 1},     {"m", 60},    {"min", 60},
                                                      {"h", 3600},  {"d", 86400}};
  const std::string_view text = time;
  const std::string_view trimmed = detail::without_blanks(text);
  const std::string_view number = trimmed.substr(0, trimmed.find_first_not_of("0123456789."));
  const auto unit = seconds_in.find(detail::without_blanks(trimmed.substr(number.size())));
  const std::size_t point = number.find('.');
  if (number.empty() || number == "." || point != number.rfind('.') || unit == seconds_in.end()) {
    detail::fail(Cause::invalid_argument,
                 '"' + std::string(text) +
                     "\" is not a time: it needs a number, and then one of us, ms, s, m, min, h "
                     "and d, as in 30s");
  }
  double value = 0;  // Not by `strtod`, which takes its decimal point from the locale.
  double weight = 1;
  for (const char digit : number.substr(0, point)) value = value * 10 + (digit - '0');
  if (point != std::string_view::npos) {
    for (const char digit : number.substr(point + 1)) value += (digit - '0') / (weight *= 10);
  }
  return std::chrono::duration<double>{value * unit->second};
}

}  // namespace vmm
