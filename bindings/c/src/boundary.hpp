#pragma once

// What every entry point needs: checked arguments on the way in, and a status on the way out.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "vmm.h"
#include "vmm/error.hpp"
#include "vmm/tags.hpp"

namespace vmm::c {

/// A failure that arises in this library. It is no `vmm::Error`, so it passes through unchanged.
struct Refusal : std::exception {
  Refusal(vmm_status why, std::string text, int number = 0)
      : status(why), message(std::move(text)), code(number) {}
  [[nodiscard]] const char* what() const noexcept override { return message.c_str(); }

  vmm_status status;
  std::string message;
  int code;
};

/// Makes the exception being handled this thread's last error.
vmm_status record_failure() noexcept;

/// A copy that lasts as long as the process. Equal texts share one.
const char* intern(std::string_view text);

/// For `vmm_names_destroy`.
char** names_of(const std::vector<std::string>& names);

template <class Body>
vmm_status guarded(Body body) noexcept {
  try {
    body();
    return VMM_OK;
  } catch (...) {
    return record_failure();
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw Refusal{VMM_INVALID_ARGUMENT, std::string(name) + " is null"};
  return *pointer;
}

/// Runs `make` only if there is a place for its result.
template <class T, class Make>
vmm_status produce(T* result, Make make) noexcept {
  return guarded([&] {
    T& place = required(result, "the result");
    place = make();
  });
}

/// For enums whose values agree with those in C. `value` may hold any bits.
template <class Enum, class CEnum>
Enum enum_of(const CEnum& value, Enum last, const char* name) {
  unsigned number = 0;
  static_assert(sizeof value == sizeof number);
  std::memcpy(&number, &value, sizeof number);
  if (number > static_cast<unsigned>(last)) {
    throw Refusal{VMM_INVALID_ARGUMENT, std::to_string(number) + " is no value for " + name};
  }
  return static_cast<Enum>(number);
}

template <class Struct>
std::size_t size_of(const Struct* given) {
  constexpr std::size_t implausible = 4096;
  const std::size_t size = required(given, "the struct").struct_size;
  if (size < sizeof size || size > implausible || size % alignof(Struct) != 0) {
    throw Refusal{VMM_INVALID_ARGUMENT, "struct_size is not set to the size of the struct"};
  }
  return size;
}

/// Members that an older caller lacks keep their `defaults`. Those of a newer one must be zero.
template <class Struct>
Struct read_struct(const Struct* given, Struct defaults) {
  if (given == nullptr) return defaults;
  const std::size_t size = size_of(given);
  const std::size_t known = std::min(size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    throw Refusal{VMM_UNAVAILABLE, "an option is set that this version of vmm does not have"};
  }
  std::memcpy(&defaults, given, known);
  return defaults;
}

/// Fills in as much as the caller has room for, and zeroes what only the caller knows.
template <class Struct>
void write_struct(Struct* result, std::size_t size, Struct value) noexcept {
  value.struct_size = size;
  std::memset(result, 0, size);
  std::memcpy(result, &value, std::min(size, sizeof value));
}

template <class Struct, class Make>
vmm_status produce_struct(Struct* result, Make make) noexcept {
  return guarded([&] {
    const std::size_t size = size_of(result);
    write_struct<Struct>(result, size, make());
  });
}

inline std::string_view tag_of(const char* tag) { return tag != nullptr ? tag : default_tag; }

inline Tags tags_of(vmm_tags tags) {
  if (tags == nullptr) return Tags::all();
  std::vector<std::string> names;
  for (; *tags != nullptr; ++tags) names.emplace_back(*tags);
  return names;
}

inline void check_callback(int result, const char* name) {
  if (result == 0) return;
  throw Refusal{VMM_CANCELLED, name + (" returned " + std::to_string(result)), result};
}

}  // namespace vmm::c
