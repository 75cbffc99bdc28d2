// Any text is refused, or is the size that floating-point arithmetic finds in it.

#include <cctype>
#include <cmath>
#include <string>

#include "fuzz/input.hpp"
#include "vmm/parse_size.hpp"

namespace vmm::fuzz {
namespace {

/// For text that is a size.
long double estimate_size(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const long double number = std::strtold(text.c_str(), nullptr);
  const std::size_t prefix = text.find_first_of("kmgtp");
  if (prefix == std::string::npos) return number;
  const auto power = static_cast<long double>(std::string_view{"kmgtp"}.find(text[prefix]) + 1);
  return number * std::pow(text[prefix + 1] == 'b' ? 1000.0L : 1024.0L, power);
}

}  // namespace

extern "C" int fuzz_sizes(const std::uint8_t* data, std::size_t size) {
  const std::string_view text{reinterpret_cast<const char*>(data), size};
  std::size_t bytes = 0;
  try {
    bytes = parse_size(text);
  } catch (const Error& error) {
    ensure(error.cause() == Cause::invalid_argument, "bad text is an invalid argument");
    return 0;
  }
  const long double error = estimate_size(std::string{text}) - static_cast<long double>(bytes);
  ensure(std::abs(error) <= 1 + 1e-17L * static_cast<long double>(bytes), "the value is right");
  ensure(parse_size(std::to_string(bytes)) == bytes, "a number of bytes reads as itself");
  return 0;
}

}  // namespace vmm::fuzz
