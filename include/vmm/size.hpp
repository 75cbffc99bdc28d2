#pragma once

#include <array>
#include <cstddef>
#include <limits>
#include <string>

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// As a limit: none.
inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

namespace detail {

void size_literal_overflows();  // Never defined: calling it stops constant evaluation.

consteval std::size_t scaled(unsigned long long count, int shift) {
  if (count > (unlimited >> shift)) size_literal_overflows();
  return static_cast<std::size_t>(count) << shift;
}

}  // namespace detail

inline namespace literals {
consteval std::size_t operator""_KiB(unsigned long long n) { return detail::scaled(n, 10); }
consteval std::size_t operator""_MiB(unsigned long long n) { return detail::scaled(n, 20); }
consteval std::size_t operator""_GiB(unsigned long long n) { return detail::scaled(n, 30); }
consteval std::size_t operator""_TiB(unsigned long long n) { return detail::scaled(n, 40); }
}  // namespace literals

/// A size for people: "512 B", "2 MiB", "1.50 GiB".
[[nodiscard]] inline std::string format_size(std::size_t bytes) {
  constexpr std::array units{" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  std::size_t unit = 0;
  while (unit + 1 < units.size() && (bytes >> (10 * (unit + 1))) != 0) ++unit;
  const std::size_t one = std::size_t{1} << (10 * unit);
  std::string text = std::to_string(bytes / one);
  if (const std::size_t rest = bytes % one; rest != 0) {
    const std::size_t hundredths = (rest / (one >> 10)) * 100 / 1024;
    text += (hundredths < 10 ? ".0" : ".") + std::to_string(hundredths);
  }
  return text + units.at(unit);
}

}  // namespace vmm
