#pragma once

#include <cuda.h>

#include <cstddef>
#include <iterator>
#include <map>

namespace vmm::cuda_stand_in {

/// The driver places allocations at multiples of this.
inline constexpr std::size_t allocation_alignment = 512;

inline std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

/// The unused parts of a range of addresses. Neighbours are joined.
class FreeRanges {
 public:
  void add(CUdeviceptr address, std::size_t size) {
    if (auto next = sizes_.extract(address + size)) size += next.mapped();
    const auto after = sizes_.lower_bound(address);
    if (after != sizes_.begin() && std::prev(after)->first + std::prev(after)->second == address) {
      std::prev(after)->second += size;
    } else {
      sizes_[address] = size;
    }
  }

  /// The range must be free.
  void remove(CUdeviceptr address, std::size_t size) {
    const auto [begin, length] = *std::prev(sizes_.upper_bound(address));
    sizes_.erase(begin);
    if (address != begin) sizes_[begin] = address - begin;
    if (address + size != begin + length) sizes_[address + size] = begin + length - address - size;
  }

  [[nodiscard]] bool contains(CUdeviceptr address, std::size_t size) const {
    const auto after = sizes_.upper_bound(address);
    return after != sizes_.begin() &&
           address + size <= std::prev(after)->first + std::prev(after)->second;
  }

  /// The start of the first free range of at least `size` bytes, or 0.
  [[nodiscard]] CUdeviceptr first_fit(std::size_t size) const {
    for (const auto& [address, length] : sizes_) {
      if (length >= size) return address;
    }
    return 0;
  }

  [[nodiscard]] const std::map<CUdeviceptr, std::size_t>& sizes() const { return sizes_; }

 private:
  std::map<CUdeviceptr, std::size_t> sizes_;
};

}  // namespace vmm::cuda_stand_in
