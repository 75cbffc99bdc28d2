#pragma once

// Host and device memory that is handled with the driver's own calls, and nothing of the library.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

#include "model.cuh"

namespace bench {

/// New host memory on huge pages, which threads touch from the front. It is pinned piece by piece.
class FreshPages {
 public:
  /// `size` is a multiple of `piece`, and that of 2 MiB.
  FreshPages(std::size_t size, std::size_t piece) : size_(size), piece_(piece) {
    madvise(data_, size_, MADV_HUGEPAGE);
    const std::size_t threads = std::max(std::thread::hardware_concurrency(), 3U) - 2;
    for (std::size_t i = 0; i < threads; ++i) {
      threads_.emplace_back([this] {
        for (std::size_t at = next_.fetch_add(page); at < size_; at = next_.fetch_add(page)) {
          for (std::size_t byte = at; byte < at + page; byte += 4_KiB) {
            static_cast<volatile std::byte*>(data_)[byte] = std::byte{1};
          }
          touched_[at / piece_] += page;
        }
      });
    }
  }
  FreshPages(const FreshPages&) = delete;
  FreshPages& operator=(const FreshPages&) = delete;
  ~FreshPages() {
    threads_.clear();
    while (pinned_ != 0) unpin_last();
    munmap(mapped_, size_ + page);
  }

  void wait_until_touched() { threads_.clear(); }

  /// Waits until the next piece is touched, and returns it.
  std::byte* pin_next() {
    while (touched_[pinned_ / piece_] != piece_) std::this_thread::yield();
    std::byte* const next = data_ + pinned_;
    check(cuMemHostRegister(next, piece_, CU_MEMHOSTREGISTER_DEVICEMAP));
    pinned_ += piece_;
    return next;
  }

  void unpin_last() noexcept {
    pinned_ -= piece_;
    cuMemHostUnregister(data_ + pinned_);
  }

 private:
  static constexpr std::size_t page = 2_MiB;

  std::size_t size_;
  std::size_t piece_;
  void* mapped_ =
      mmap(nullptr, size_ + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::byte* data_ =
      static_cast<std::byte*>(mapped_) + (page - reinterpret_cast<std::size_t>(mapped_) % page);
  std::vector<std::atomic<std::size_t>> touched_ =
      std::vector<std::atomic<std::size_t>>(size_ / piece_);
  std::atomic<std::size_t> next_ = 0;
  std::size_t pinned_ = 0;
  std::vector<std::jthread> threads_;
};

/// A range of device addresses, with a handle for each buffer of the other benchmarks' models.
class Chunks {
 public:
  explicit Chunks(std::size_t size) : size_(size) {
    check(cuMemAddressReserve(&base_, size_, 0, 0, 0));
  }
  Chunks(const Chunks&) = delete;
  Chunks& operator=(const Chunks&) = delete;
  ~Chunks() { cuMemAddressFree(base_, size_); }

  struct Chunk {
    CUdeviceptr address;
    std::size_t size;
    CUmemGenericAllocationHandle& handle;
  };

  /// Applies the steps to one chunk after another.
  template <class... Steps>
  void each(Steps... steps) {
    CUdeviceptr address = base_;
    for (std::size_t i = 0; i < sizes_.size(); address += sizes_[i++]) {
      (steps(Chunk{address, sizes_[i], handles_[i]}), ...);
    }
  }

  static void create(Chunk chunk) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location;
    check(cuMemCreate(&chunk.handle, chunk.size, &properties, 0));
  }
  static void map(Chunk chunk) {
    const CUmemAccessDesc access{location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(cuMemMap(chunk.address, chunk.size, 0, chunk.handle, 0));
    check(cuMemSetAccess(chunk.address, chunk.size, &access, 1));
  }
  static void unmap(Chunk chunk) { check(cuMemUnmap(chunk.address, chunk.size)); }
  static void release(Chunk chunk) { check(cuMemRelease(chunk.handle)); }

  [[nodiscard]] CUdeviceptr base() const { return base_; }

 private:
  static constexpr CUmemLocation location{CU_MEM_LOCATION_TYPE_DEVICE, 0};

  std::size_t size_;
  std::vector<std::size_t> sizes_ = layer_sizes(size_);
  std::vector<CUmemGenericAllocationHandle> handles_ =
      std::vector<CUmemGenericAllocationHandle>(sizes_.size());
  CUdeviceptr base_ = 0;
};

}  // namespace bench
