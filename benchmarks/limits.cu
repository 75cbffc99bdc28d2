// What the driver and the kernel allow, with no library in between: the least that a first pause, a
// pause with nothing to copy, and a switch can take, and the least that pinning stalls a neighbour.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "support/cycles.cuh"
#include "support/neighbour.cuh"
#include "support/reading.cuh"

namespace bench {
namespace {

constexpr std::size_t size = 8_GiB;
constexpr std::size_t usual_piece = 64_MiB;

/// New host memory on huge pages, which threads touch from the front. It is pinned piece by piece.
class FreshPages {
 public:
  explicit FreshPages(std::size_t piece = usual_piece) : piece_(piece) {
    madvise(data_, size, MADV_HUGEPAGE);
    const std::size_t threads = std::max(std::thread::hardware_concurrency(), 3U) - 2;
    for (std::size_t i = 0; i < threads; ++i) {
      threads_.emplace_back([this] {
        for (std::size_t at = next_.fetch_add(page); at < size; at = next_.fetch_add(page)) {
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
    munmap(mapped_, size + page);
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

  std::size_t piece_;
  void* mapped_ =
      mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::byte* data_ =
      static_cast<std::byte*>(mapped_) + (page - reinterpret_cast<std::size_t>(mapped_) % page);
  std::vector<std::atomic<std::size_t>> touched_ =
      std::vector<std::atomic<std::size_t>>(size / piece_);
  std::atomic<std::size_t> next_ = 0;
  std::size_t pinned_ = 0;
  std::vector<std::jthread> threads_;
};

/// A range of device addresses, with a handle for each buffer of the other benchmarks' models.
class Chunks {
 public:
  Chunks() { check(cuMemAddressReserve(&base_, size, 0, 0, 0)); }
  Chunks(const Chunks&) = delete;
  Chunks& operator=(const Chunks&) = delete;
  ~Chunks() { cuMemAddressFree(base_, size); }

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

  std::vector<std::size_t> sizes_ = layer_sizes(size);
  std::vector<CUmemGenericAllocationHandle> handles_ =
      std::vector<CUmemGenericAllocationHandle>(sizes_.size());
  CUdeviceptr base_ = 0;
};

class LimitsBenchmark {
 public:
  LimitsBenchmark(int argc, char** argv) : harness_(argc, argv, {}) {}

  void run() {
    harness_.run(hardware(),
                 {{"pinning", [&] { pinning(); }},
                  {"stalling", [&] { stalling(); }},
                  {"releasing", [&] { releasing(); }},
                  {"switching", [&] { switching(); }}},
                 [&] { link_.report(harness_); });
  }

 private:
  /// `timed` returns its own seconds.
  template <class Timed>
  void row(const std::string& name, Direction direction, Timed timed) {
    Timings timings;
    for (int i = 0; i < harness_.repeats(); ++i) {
      const double seconds = timed();
      stay_paused();
      timings.add(seconds, link_.measure(direction, size));
    }
    harness_.reference_row(name, timings.ratios, {timings.unit, 1});
  }

  void pinning() {
    row("touching new host memory", Direction::to_host, [&] {
      std::optional<FreshPages> pages;
      return seconds_of([&] { pages.emplace().wait_until_touched(); });
    });
    row("pinning it, once it is touched", Direction::to_host, [&] {
      FreshPages pages;
      pages.wait_until_touched();
      return seconds_of([&] {
        for (std::size_t at = 0; at < size; at += usual_piece) pages.pin_next();
      });
    });
    chunks_.each(Chunks::create, Chunks::map);
    row("touching, pinning and copying, overlapped", Direction::to_host, [&] {
      std::optional<FreshPages> pages;
      return seconds_of([&] {
        pages.emplace();
        for (std::size_t at = 0; at < size; at += usual_piece) {
          check(cuMemcpyDtoHAsync(pages->pin_next(), chunks_.base() + at, usual_piece, stream_));
        }
        stream_.synchronize();
      });
    });
    chunks_.each(Chunks::unmap, Chunks::release);
  }

  void stalling() {
    Neighbour neighbour{device_};
    Samples alone;
    for (int i = 0; i < harness_.repeats(); ++i) {
      alone.add(neighbour.longest_stall_during(
          [] { std::this_thread::sleep_for(std::chrono::milliseconds{400}); }));
    }
    harness_.reference_row("longest stall, with nothing else at work", alone, ms);
    for (const std::size_t piece : {usual_piece, 16_MiB}) stalls_by_pieces(neighbour, piece);
  }

  /// It copies nothing, and sleeps after each call, so that the neighbour gets the driver's lock.
  void stalls_by_pieces(Neighbour& neighbour, std::size_t piece) {
    const auto for_each_piece = [&](auto call) {
      for (std::size_t at = 0; at < size; at += piece) {
        call();
        std::this_thread::sleep_for(std::chrono::microseconds{1});
      }
    };
    Samples pinning_stalls;
    Samples unpinning_stalls;
    Timings timings;
    for (int i = 0; i < harness_.repeats(); ++i) {
      std::optional<FreshPages> pages;
      double seconds = 0;
      pinning_stalls.add(neighbour.longest_stall_during([&] {
        seconds = seconds_of([&] {
          pages.emplace(piece);
          for_each_piece([&] { pages->pin_next(); });
        });
      }));
      unpinning_stalls.add(
          neighbour.longest_stall_during([&] { for_each_piece([&] { pages->unpin_last(); }); }));
      timings.add(seconds, link_.measure(Direction::to_host, size));
    }
    const std::string name = "pieces of " + vmm::format_size(piece) + ": ";
    harness_.reference_row(name + "touching and pinning", timings.ratios, {timings.unit, 1});
    harness_.reference_row(name + "longest stall in that", pinning_stalls, ms);
    harness_.reference_row(name + "longest stall in unpinning", unpinning_stalls, ms);
  }

  void releasing() {
    row("reading every byte, unmapping and releasing", Direction::to_host, [&] {
      chunks_.each(Chunks::create, Chunks::map);
      auto* const data = reinterpret_cast<std::byte*>(chunks_.base());
      visit({Bytes{data, size}}, Data::random, Step::write);
      return seconds_of([&] {
        read_once(data, size, nullptr);
        check(cudaDeviceSynchronize());
        chunks_.each(Chunks::unmap, Chunks::release);
      });
    });
  }

  /// On a full device, one model's memory goes and another's is loaded.
  void switching() {
    const Pinned host{device_, 256_MiB};
    const auto load = [&](Chunks::Chunk chunk) {
      check(cuMemcpyHtoDAsync(chunk.address, host.data(), chunk.size, stream_));
    };
    chunks_.each(Chunks::create, Chunks::map);
    const vmm::RawAllocation ballast{device_, device_.memory_info().free - 256_MiB};
    const auto switch_row = [&](const std::string& name, auto steps) {
      row(name, Direction::to_device, [&] {
        return seconds_of([&] {
          steps();
          stream_.synchronize();
        });
      });
    };
    switch_row("releasing, and creating each chunk as it is loaded", [&] {
      chunks_.each(Chunks::unmap, Chunks::release);
      chunks_.each(Chunks::create, Chunks::map, load);
    });
    switch_row("releasing, creating all, and loading", [&] {
      chunks_.each(Chunks::unmap, Chunks::release);
      chunks_.each(Chunks::create, Chunks::map);
      chunks_.each(load);
    });
    switch_row("mapping the same chunks again as they are loaded", [&] {
      chunks_.each(Chunks::unmap);
      chunks_.each(Chunks::map, load);
    });
    chunks_.each(Chunks::unmap, Chunks::release);
  }

  Harness harness_;
  Device device_{0};
  Link link_{device_, size};
  vmm::Stream<vmm::Cuda> stream_{device_};
  Chunks chunks_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::LimitsBenchmark>(argc, argv); }
