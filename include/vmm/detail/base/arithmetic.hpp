#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>

#include "vmm/error.hpp"

namespace vmm::detail {

/// No machine has this much address space. Sizes up to it can be added without overflow.
inline constexpr std::size_t largest_size = std::size_t{1} << 60;

constexpr std::size_t round_down(std::size_t size, std::size_t unit) { return size - size % unit; }
constexpr std::size_t divide_up(std::size_t size, std::size_t unit) {
  return size / unit + (size % unit == 0 ? 0 : 1);
}
constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
  return divide_up(size, unit) * unit;
}
/// `a - b`, or zero if that is negative.
constexpr std::size_t excess(std::size_t a, std::size_t b) { return a > b ? a - b : 0; }

[[noreturn, gnu::noinline]] inline void fail_overflow(std::size_t size, const char* operation) {
  throw OutOfMemory(Resource::address_space, operation + std::string(": the size overflows"), size,
                    0);
}

/// `round_up` for a size that comes from the user.
inline std::size_t checked_round_up(std::size_t size, std::size_t unit, const char* operation) {
  if (size > largest_size) fail_overflow(size, operation);
  return round_up(size, unit);
}

/// Throws unless `size` bytes at `offset` lie within `total`.
inline void check_within(std::size_t offset, std::size_t size, std::size_t total,
                         const char* operation) {
  if (offset > total || size > total - offset) {
    fail(Cause::invalid_argument, operation + (": " + std::to_string(size)) + " bytes at offset " +
                                      std::to_string(offset) + " lie outside the " +
                                      std::to_string(total) + " there are");
  }
}

inline void check_aligned(std::size_t value, std::size_t unit, const char* operation) {
  if (value % unit != 0) {
    fail(Cause::invalid_argument,
         operation + (": " + std::to_string(value)) + " is not aligned to " + format_size(unit));
  }
}

inline std::uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

inline std::string format_address(const void* pointer) {
  std::array<char, 16> digits{};
  char* end = std::to_chars(digits.begin(), digits.end(), address_of(pointer), 16).ptr;
  return "0x" + std::string(digits.begin(), end);
}

}  // namespace vmm::detail
