#pragma once

// A call of a function whose signature is not known. Passing on more arguments than a function has
// does no harm, so one signature can forward them all.

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

// clang-format off
#define VMM_WORDS(T) T w0, T w1, T w2, T w3, T w4, T w5, T w6, T w7, T w8, T w9, T w10, T w11, \
                     T w12, T w13, T w14, T w15, T w16, T w17
#define VMM_ANY_PARAMETERS VMM_WORDS(::vmm::run::Word), double f0, double f1
// clang-format on

namespace vmm::run {

using Word = std::uintptr_t;
using AnyFunction = int (*)(VMM_ANY_PARAMETERS);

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
      return reinterpret_cast<AnyFunction>(function)(each..., first_float, second_float);
    };
    return std::apply(call, words);
  }

  std::array<Word, 18> words;
  double first_float;
  double second_float;
  const void* caller;
};

}  // namespace vmm::run
