#pragma once

// What every entry point needs: checked arguments on the way in, and a status on the way out.

#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "vmm.h"
#include "vmm/error.hpp"
#include "vmm/tags.hpp"

// Here the two are defined, and their version needs no check.
#undef vmm_arena_create
#undef vmm_process_arena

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
void check_size(const Struct& given) {
  if (given.struct_size == sizeof given) return;
  throw Refusal{
      VMM_INVALID_ARGUMENT,
      "struct_size is " + std::to_string(given.struct_size) + " and not " +
          std::to_string(sizeof given) +
          ": set it, and build the program with the vmm.h of release " VMM_HEADER_VERSION};
}

template <class Struct>
Struct read_struct(const Struct* given, Struct defaults = {}) {
  if (given == nullptr) return defaults;
  check_size(*given);
  return *given;
}

/// `make` need not set `struct_size`.
template <class Struct, class Make>
vmm_status produce_struct(Struct* result, Make make) noexcept {
  return guarded([&] {
    check_size(required(result, "the struct"));
    *result = make();
    result->struct_size = sizeof *result;
  });
}

/// Its last copy calls `release`, unless that is null.
inline std::shared_ptr<void> share_user(void* user, void (*release)(void*)) {
  return {user, [release](void* pointer) {
            if (release != nullptr) release(pointer);
          }};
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
