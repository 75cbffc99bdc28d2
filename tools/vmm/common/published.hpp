#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace vmm::run {

/// A struct that one writer shares with other processes. Nobody waits, so a reader may get some
/// members from before a change and some from after it. No member may be larger than a word.
template <class T>
class Published {
 public:
  Published() noexcept { store(T{}); }

  void store(const T& value) noexcept {
    const auto words = std::bit_cast<Words>(value);
    for (std::size_t i = 0; i < size; ++i) words_[i].store(words[i]);
  }

  [[nodiscard]] T load() const noexcept {
    Words words;
    for (std::size_t i = 0; i < size; ++i) words[i] = words_[i].load();
    return std::bit_cast<T>(words);
  }

 private:
  static constexpr std::size_t size = sizeof(T) / sizeof(std::uint64_t);
  using Words = std::array<std::uint64_t, size>;

  std::array<std::atomic<std::uint64_t>, size> words_;
};

}  // namespace vmm::run
