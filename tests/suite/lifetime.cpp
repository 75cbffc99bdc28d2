#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <functional>
#include <optional>
#include <thread>
#include <utility>

#include "support/bytes.hpp"
#include "support/child.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

/// Destroys the owners in the given order, each on a thread of its own.
template <std::size_t Count>
void destroy_in_order(const std::array<std::size_t, Count>& order,
                      const std::array<std::function<void()>, Count>& destroy) {
  for (const std::size_t index : order) std::thread{destroy.at(index)}.join();
}

TEST_CASE("an allocation and a reservation and their mapping can go in any order") {
  const Reports reports;
  const auto gpu = open_device(reports.options());
  std::array<std::size_t, 3> order{0, 1, 2};
  do {
    RawAllocation memory{gpu, 1};
    Reservation range{gpu, 1};
    Mapping mapping = range.map(0, memory);
    upload(gpu, mapping.data(), 4_KiB, 1);
    bool intact = false;
    destroy_in_order(order, {[&] { memory = {}; }, [&] { range = {}; },
                             [&] {
                               intact = static_cast<bool>(holds(gpu, mapping.data(), 4_KiB, 1));
                               mapping = {};
                             }});
    CHECK(intact);
  } while (std::ranges::next_permutation(order).found);
  CHECK(reports.messages().empty());
}

TEST_CASE("an allocator and its buffers and streams can go in any order on any thread") {
  const Reports reports;
  const Quota quota;
  std::array<std::size_t, 4> order{0, 1, 2, 3};
  do {
    std::optional allocator = VmmAllocator{open_device(reports.options()), {.quota = quota}};
    std::optional stream = Stream{allocator->device()};
    Buffer buffer = allocator->allocate(1000);
    GrowableBuffer growable = allocator->allocate_growable(2 * allocator->device().granularity());
    growable.commit_ahead(unlimited);
    allocator->deallocate_async(allocator->allocate_async(1000, *stream), *stream);
    destroy_in_order(order, {[&] { allocator.reset(); }, [&] { stream.reset(); },
                             [&] { buffer.reset(); }, [&] { growable = {}; }});
    CHECK(quota.used() == 0);
  } while (std::ranges::next_permutation(order).found);
  CHECK(reports.messages().empty());
}

TEST_CASE("buffers still work when their allocator is gone") {
  const auto gpu = open_device();
  VmmAllocator allocator{gpu};
  GrowableBuffer growable = allocator.allocate_growable(1);
  static_cast<void>(VmmAllocator{std::move(allocator)});
  growable.resize(1000);
  upload(gpu, growable, 1);
  CHECK(holds(gpu, growable, 1));
  // NOLINTNEXTLINE(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
  CHECK_REFUSED(allocator.allocate(1), Cause::invalid_state, "moved from");
}

TEST_CASE("a forked child is refused and can destroy everything without harming its parent") {
  const auto gpu = open_device();
  std::optional allocator = VmmAllocator{gpu};
  std::optional stream = Stream{gpu};
  std::optional region = Region{gpu, 1};
  region->commit();
  Buffer buffer = allocator->allocate(1000);
  GrowableBuffer growable = allocator->allocate_growable(1);
  growable.commit_ahead(1);
  upload(gpu, buffer, 1);
  upload(gpu, region->data(), 1000, 2);

  CHECK(run_forked([&] {
          int refusals = 0;
          const std::array<std::function<void()>, 4> calls{
              [&] { static_cast<void>(allocator->allocate(1)); }, [&] { growable.resize(1); },
              [&] { region->decommit(); }, [&] { stream->synchronize(); }};
          for (const auto& call : calls) {
            try {
              call();
            } catch (const Error& error) {
              refusals += error.cause() == Cause::invalid_state ? 1 : 0;
            }
          }
          allocator.reset();
          buffer.reset();
          growable = {};
          region.reset();
          stream.reset();
          return refusals;
        }) == 4);
  CHECK(holds(gpu, buffer, 1));
  CHECK(holds(gpu, region->data(), 1000, 2));
}

struct OwnersAtExit {
  std::optional<VmmAllocator<DefaultBackend>> allocator;
  std::optional<Stream<DefaultBackend>> stream;
  Buffer buffer;
  GrowableBuffer<DefaultBackend> growable;

  void fill() {
    allocator.emplace(open_device());
    stream.emplace(allocator->device());
    buffer = allocator->allocate(1000);
    allocator->deallocate_async(allocator->allocate_async(1000, *stream), *stream);
    growable = allocator->allocate_growable(64_MiB);
    growable.commit_ahead(unlimited);
  }
};

TEST_CASE("child: exit with owners in static variables", "[.child]") {
  parent_socket();
  static OwnersAtExit older_than_the_driver;
  older_than_the_driver.fill();
  static OwnersAtExit younger_than_the_driver;
  younger_than_the_driver.fill();
}

TEST_CASE("owners in static variables let the process exit cleanly and silently") {
  require_device();
  Child child{"child: exit with owners in static variables"};
  CHECK_BLANK(child.finish());
  CHECK_BLANK(child.output());
}

}  // namespace
}  // namespace vmm::test
