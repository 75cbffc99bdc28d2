// The stream-ordered allocator beside `cudaMallocAsync`, and growth beside the bare driver calls.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "support/cuda_machine.hpp"
#include "support/harness.hpp"
#include "support/trace.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace bench {
namespace {

using namespace vmm::literals;
using Stream = vmm::Stream<vmm::Cuda>;

struct Ours {
  explicit Ours(const Device& device) : allocator(device) {}

  void* allocate(std::size_t size, cudaStream_t stream) {
    return allocator.allocate_async(size, stream).release();
  }
  void free(void* data, cudaStream_t stream) { allocator.deallocate_async(data, stream); }
  [[nodiscard]] std::size_t resident() const { return allocator.stats().resident_bytes; }

  vmm::VmmAllocator<vmm::Cuda> allocator;
};

/// The device's default pool, emptied, with its release threshold at the maximum.
struct Theirs {
  explicit Theirs(const Device& device) {
    device.synchronize();
    check(cudaDeviceGetDefaultMemPool(&pool, device.ordinal()));
    check(cudaMemPoolTrimTo(pool, 0));
    std::uint64_t most = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &most));
  }

  static void* allocate(std::size_t size, cudaStream_t stream) {
    void* data = nullptr;
    check(cudaMallocAsync(&data, size, stream));
    return data;
  }
  static void free(void* data, cudaStream_t stream) { check(cudaFreeAsync(data, stream)); }
  [[nodiscard]] std::size_t resident() const {
    std::uint64_t bytes = 0;
    check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &bytes));
    return bytes;
  }

  cudaMemPool_t pool = nullptr;
};

class AllocatorBenchmark {
 public:
  AllocatorBenchmark(int argc, char** argv) : harness_(argc, argv, {}) {
    for (int i = 0; i < 8; ++i) streams_.emplace_back(device_);
  }

  void run() {
    harness_.run(hardware(), {{"warm", [&] { warm(); }},
                              {"threads", [&] { threads(); }},
                              {"trace", [&] { trace(); }},
                              {"blocks", [&] { blocks(); }},
                              {"growth", [&] { growth(); }}});
  }

 private:
  /// The time of one of the `count` things that `work` does, after a run to warm up.
  template <class Work>
  Samples each_of(std::size_t count, Work work) {
    Samples samples;
    for (int i = -1; i < harness_.repeats(); ++i) {
      device_.synchronize();
      const double seconds = seconds_of(work);
      if (i >= 0) samples.add(seconds / static_cast<double>(count));
    }
    return samples;
  }

  void compare(const std::string& name, const Samples& ours, const Samples& theirs, Unit unit,
               double at_most) {
    harness_.reference_row(name + ": cudaMallocAsync", theirs, unit);
    harness_.row(name + ": vmm", ours, unit);
    harness_.row(name + ": ratio", ours, {"x", theirs.median()}, at_most);
  }

  /// The time of an allocate and a free, over all threads together.
  template <class Allocator>
  Samples pairs(std::size_t size, std::size_t thread_count) {
    constexpr std::size_t count = 20'000;
    Allocator allocator{device_};
    return each_of(count * thread_count, [&] {
      std::vector<std::jthread> team;
      team.reserve(thread_count);
      for (std::size_t t = 0; t < thread_count; ++t) {
        team.emplace_back([&, stream = streams_[t].native()] {
          for (std::size_t i = 0; i < count; ++i) {
            allocator.free(allocator.allocate(size, stream), stream);
          }
        });
      }
    });
  }

  void warm() {
    for (const std::size_t size : {4_KiB, 1_MiB, 256_MiB}) {
      compare(vmm::format_size(size), pairs<Ours>(size, 1), pairs<Theirs>(size, 1), us, 0.5);
    }
    const Stream& stream = streams_[0];
    vmm::Event event{device_};
    // Each call must learn which stream it has, and whether that is capturing.
    const auto driver_calls = [&] {
      for (int i = 0; i < 20'000; ++i) {
        for (int call = 0; call < 2; ++call) vmm::Cuda::identify(device_.context(), stream);
        event.record(stream);
      }
    };
    harness_.row("vmm's driver calls alone", each_of(20'000, driver_calls), us);
  }

  void threads() { compare("8 threads", pairs<Ours>(1_MiB, 8), pairs<Theirs>(1_MiB, 8), us, 0.5); }

  struct Replay {
    Samples first;
    Samples later;
    Samples peak;
  };

  /// Neither allocator gives memory back meanwhile, so what it holds at the end is its peak.
  template <class Allocator>
  Replay replay(const Trace& trace, Allocator allocator) {
    std::vector<void*> blocks(trace.blocks());
    const auto once = [&] {
      for (const Trace::Call& call : trace.calls()) {
        if (call.size != 0) {
          blocks[call.block] = allocator.allocate(call.size, streams_[call.stream]);
        } else {
          allocator.free(blocks[call.block], streams_[call.stream]);
        }
      }
    };
    return {Samples{seconds_of(once)}, each_of(1, once),
            Samples{static_cast<double>(allocator.resident())}};
  }

  void trace() {
    const Trace trace{5000, 1};
    const Replay ours = replay(trace, Ours{device_});
    const Replay theirs = replay(trace, Theirs{device_});
    compare("trace, from empty", ours.first, theirs.first, ms, 1);
    compare("trace, again", ours.later, theirs.later, ms, 1);
    compare("trace, peak resident", ours.peak, theirs.peak, mib, 1);
    harness_.row("trace, peak resident by peak live", ours.peak,
                 {"x", static_cast<double>(trace.peak_live())}, 1.1);
  }

  /// Frees a block at random and allocates another, among `count`.
  Samples churn(std::size_t count) {
    constexpr std::size_t steps = 100'000;
    Ours allocator{device_};
    const cudaStream_t stream = streams_[0];
    std::mt19937_64 random;
    const auto allocate = [&] { return allocator.allocate(256 * (1 + random() % 4), stream); };
    std::vector<void*> live(count);
    for (void*& block : live) block = allocate();
    return each_of(2 * steps, [&] {
      for (std::size_t i = 0; i < steps; ++i) {
        void*& block = live[random() % count];
        allocator.free(block, stream);
        block = allocate();
      }
    });
  }

  void blocks() {
    const Samples few = churn(100'000);
    harness_.row("a call among 100,000 live blocks", few, us);
    harness_.row("a call among 1,000,000", churn(1'000'000), {"x", few.median()}, 1.5);
  }

  /// Takes turns with the bare calls, since the driver's times drift.
  void growth() {
    constexpr std::size_t pages = 512;
    constexpr std::size_t page = 2_MiB;
    const vmm::Reservation range{device_, pages * page};
    const auto base = reinterpret_cast<CUdeviceptr>(range.data());
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    const CUmemAccessDesc rights{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    std::vector<CUmemGenericAllocationHandle> handles(pages);

    vmm::VmmAllocator allocator{device_};
    vmm::GrowableBuffer cache = allocator.allocate_growable(2 * pages * page);
    const auto grow = [&] { cache.resize(cache.size() + page); };
    Samples bare;
    Samples ours;
    for (std::size_t i = 0; i < pages; ++i) {
      bare.time([&] {
        check(cuMemCreate(&handles[i], page, &properties, 0));
        check(cuMemMap(base + i * page, page, 0, handles[i], 0));
        check(cuMemSetAccess(base + i * page, page, &rights, 1));
      });
      ours.time(grow);
    }
    check(cuMemUnmap(base, pages * page));
    for (const auto handle : handles) check(cuMemRelease(handle));

    cache.commit_ahead(pages * page);
    while (cache.committed_bytes() != cache.capacity()) std::this_thread::yield();
    Samples ahead;
    for (std::size_t i = 0; i < pages; ++i) ahead.time(grow);
    harness_.reference_row("grow by 2 MiB: the bare calls", bare, us);
    harness_.row("grow by 2 MiB: vmm", ours, {"x", bare.median()}, 1.2);
    harness_.row("grow by 2 MiB, committed ahead", ahead, us, 2);
  }

  Harness harness_;
  Device device_{0};
  std::vector<Stream> streams_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::AllocatorBenchmark>(argc, argv); }
