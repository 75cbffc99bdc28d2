#pragma once

// A call of a function whose signature is not known. On x86-64 and AArch64, passing on more
// arguments than a function has does no harm, so one signature can forward them all.

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

// clang-format off
#define VMM_WORDS(T) T w0, T w1, T w2, T w3, T w4, T w5, T w6, T w7, T w8, T w9, T w10, T w11, \
                     T w12, T w13, T w14, T w15, T w16, T w17
#define VMM_ANY_PARAMETERS VMM_WORDS(::vmm::run::Word), double f0, double f1
#define VMM_THIS_CALL ::vmm::run::Call{{VMM_WORDS()}, f0, f1, __builtin_return_address(0)}
// clang-format on

namespace vmm::run {

using Word = std::uintptr_t;

struct Call {
  /// The integer or pointer argument with that index.
  template <class T>
  [[nodiscard]] T get(std::size_t index) const {
    if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(words.at(index));
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(static_cast<std::underlying_type_t<T>>(words.at(index)));
    } else {
      return static_cast<T>(words.at(index));
    }
  }

  int forward_to(void* function) const {
    const auto call = [&](auto... each) {
      return reinterpret_cast<int (*)(VMM_ANY_PARAMETERS)>(function)(each..., first_float,
                                                                     second_float);
    };
    return std::apply(call, words);
  }

  std::array<Word, 18> words;
  double first_float;
  double second_float;
  const void* caller;
};

/// Handles a call of the entry point with that number. Those of the exports come first.
int dispatch(std::size_t entry, const Call& call) noexcept;
/// The same for a function that `is_frequent_query`, in a fraction of the time.
int dispatch_query(Word w0, Word w1, Word w2, std::size_t entry) noexcept;

/// The names of the driver's functions that the shim exports.
[[nodiscard]] std::size_t export_count() noexcept;
[[nodiscard]] const char* export_name(std::size_t entry) noexcept;

/// There are entry points for this many more functions, which `cuGetProcAddress` may find.
inline constexpr std::size_t spare_count = 1024;
[[nodiscard]] void* entry_point(std::size_t entry) noexcept;

}  // namespace vmm::run
