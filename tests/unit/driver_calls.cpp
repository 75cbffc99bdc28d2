#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "small.hpp"
#include "suite/arena_rig.hpp"
#include "support/bytes.hpp"
#include "support/errors.hpp"
#include "support/work.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test::small {
namespace {

std::size_t memory_calls(const Faults& faults) {
  std::size_t total = 0;
  for (const Call call : {Call::create, Call::release, Call::reserve, Call::unreserve, Call::map,
                          Call::set_access, Call::unmap, Call::synchronize_device}) {
    total += faults.calls(call);
  }
  return total;
}

TEST_CASE("warm allocation on a stream touches no memory call and queries no event") {
  const Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{}};
  const Stream stream{allocator.device()};
  allocator.deallocate_async(allocator.allocate_async(4 * page, stream), stream);
  const std::size_t before = memory_calls(faults);
  for (int i = 0; i < 1000; ++i) {
    allocator.deallocate_async(allocator.allocate_async(4 * page, stream), stream);
  }
  CHECK(memory_calls(faults) == before);
  CHECK(faults.calls(Call::is_complete) == 0);
  CHECK(faults.live(Object::event) <= 256);
}

TEST_CASE("a fence is kept however many later frees crowd its stream") {
  const Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{}};
  const Stream stream{allocator.device()};
  Buffer early = allocator.allocate(page, "early");
  Gate gate{stream};
  allocator.deallocate_async(std::move(early), stream);
  for (int i = 0; i < 600; ++i) {
    allocator.deallocate_async(allocator.allocate_async(page, stream), stream);
  }
  CHECK(allocator.trim() == 0);
  gate.open();
  stream.synchronize();
  CHECK(allocator.trim() == 2 * page);
}

TEST_CASE("a full device is relieved from the cache with no device-wide wait and no lock held") {
  Faults faults{{.granularity = page, .memory = 4 * page}};
  VmmAllocator allocator{Device<Fake>{}};
  const Stream stream{allocator.device()};
  const Buffer neighbour = allocator.allocate(256, "small");
  Buffer buffer = allocator.allocate_async(3 * page, stream);
  Gate gate{stream};
  allocator.deallocate_async(std::move(buffer), stream);

  auto waiter = std::async(std::launch::async, [&] { return allocator.allocate(2 * page, "b"); });
  REQUIRE(comes_true([&] { return faults.calls(Call::is_complete) > 3; }));
  const Buffer meanwhile = allocator.allocate(256, "small");
  CHECK(allocator.stats().pending_bytes == 3 * page);
  CHECK(gate.is_closed());

  gate.open();
  const Buffer got = waiter.get();
  CHECK(allocator.stats(default_tag).cached_bytes == page);
  CHECK_OUT_OF(allocator.allocate(2 * page), Resource::device);
  CHECK(faults.calls(Call::synchronize_device) == 0);
}

TEST_CASE("a slow driver call blocks neither stats nor other allocations") {
  Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{}};
  std::atomic<int> arrivals{0};
  std::atomic<bool> done{false};
  faults.before(Call::create, [&] {
    if (arrivals++ == 0) comes_true([&] { return done.load(); });
  });
  auto slow = std::async(std::launch::async, [&] { return allocator.allocate(page); });
  REQUIRE(comes_true([&] { return arrivals != 0; }));
  const Buffer quick = allocator.allocate(page);
  CHECK(allocator.stats().live_buffers == 1);
  done = true;
  CHECK(slow.get());
}

TEST_CASE("a margin is left to the byte") {
  const Faults faults{{.granularity = page, .memory = 5 * page}};
  VmmAllocator allocator{Device<Fake>{}, {.margin = 2 * page}};
  const Buffer fits = allocator.allocate(3 * page);
  CHECK_OUT_OF(allocator.allocate(1), Resource::device, "margin");
}

TEST_CASE("a large buffer takes few handles and many small ones waste little") {
  const Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{}};
  const Buffer large = allocator.allocate(2 * chunk + 1, "large");
  CHECK(faults.live(Object::handle) == 3);

  std::vector<Buffer> buffers(4000);
  for (Buffer& buffer : buffers) buffer = allocator.allocate(4_KiB, "small");
  CHECK(allocator.stats("small").resident_bytes <= 4000 * 4_KiB + 5 * page);
  CHECK(faults.live(Object::handle) < 100);
  CHECK(allocator.stats().resident_bytes == faults.bytes(Object::handle));
  CHECK(allocator.stats().reserved_bytes == faults.bytes(Object::reservation));
}

TEST_CASE("an alias calls the driver only for the pages that change") {
  const Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{}};
  GrowableBuffer pool = allocator.allocate_growable(8 * page);
  GrowableBuffer view = allocator.allocate_growable(4 * page);
  pool.resize(8 * page);
  view.alias(0, pool, 0, 4 * page);
  view.alias(page, pool, 7 * page, page);
  const std::size_t maps = faults.calls(Call::map);

  view.alias(0, pool, 0, 4 * page);
  CHECK(faults.calls(Call::map) == maps + 1);
  const std::size_t calls = faults.calls();
  view.alias(0, pool, 0, 4 * page);
  CHECK(faults.calls() == calls);
}

TEST_CASE("pages committed ahead come from another thread and make growing free") {
  Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{}};
  GrowableBuffer kv = allocator.allocate_growable(100 * page);
  std::atomic<int> on_this_thread{0};
  faults.before(Call::create, [&, id = std::this_thread::get_id()] {
    if (std::this_thread::get_id() == id) ++on_this_thread;
  });
  kv.commit_ahead(3 * page);
  REQUIRE(comes_true([&] { return allocator.stats().live_bytes == 3 * page; }));
  CHECK(kv.size() == 0);
  const std::size_t calls = faults.calls();
  kv.resize(3 * page);
  CHECK(faults.calls() == calls);
  CHECK(on_this_thread == 0);
}

TEST_CASE("committing ahead stops quietly at the quota and never undoes a shrink") {
  const Faults faults{small_machine};
  const Reports reports;
  const Quota quota{8 * page};
  {
    VmmAllocator allocator{Device<Fake>{0, reports.options()}, {.quota = quota}};
    GrowableBuffer kv = allocator.allocate_growable(100 * page);
    for (int round = 0; round < 50; ++round) {
      kv.resize(page);
      kv.commit_ahead(unlimited);
      if (round == 0) REQUIRE(comes_true([&] { return kv.committed_bytes() == 8 * page; }));
      kv.resize(0);
      CHECK(allocator.stats().live_bytes == 0);
      CHECK(quota.used() == 0);
    }
  }
  CHECK(reports.messages().empty());
}

TEST_CASE("peer rights and properties hold for every page that is added later") {
  const Faults faults{small_machine};
  const MemoryProperties properties{.shareable = true, .rdma = true};
  VmmAllocator allocator{Device<Fake>{0}};
  allocator.set_properties("kv", properties);
  GrowableBuffer kv = allocator.allocate_growable(4 * page, "kv");
  kv.resize(page);
  allocator.set_access("kv", Device<Fake>{1}, Access::read);
  kv.resize(4 * page);
  for (std::size_t offset = 0; offset < kv.size(); offset += page) {
    CHECK(faults.access(byte_at(kv.data(), offset), 0) == Access::read_write);
    CHECK(faults.access(byte_at(kv.data(), offset), 1) == Access::read);
    CHECK(faults.properties(byte_at(kv.data(), offset)) == properties);
  }
  CHECK(faults.access(allocator.allocate(1, "other").data(), 1) == Access::none);

  const std::size_t waits = faults.calls(Call::synchronize_device);
  kv.resize(page);
  CHECK(faults.calls(Call::synchronize_device) == waits + 2);
  allocator.set_access("kv", Device<Fake>{1}, Access::none);
  CHECK(faults.access(kv.data(), 1) == Access::none);
}

TEST_CASE("a growable buffer that has no pages is destroyed without a wait") {
  const Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{0}};
  const Buffer resident = allocator.allocate(page);
  GrowableBuffer empty = allocator.allocate_growable(4 * page);
  GrowableBuffer used = allocator.allocate_growable(4 * page);
  empty.resize(page);
  empty.resize(0, Wait::none);
  used.resize(page);
  const std::size_t waits = faults.calls(Call::synchronize_device);
  empty = {};
  CHECK(faults.calls(Call::synchronize_device) == waits);
  used = {};
  CHECK(faults.calls(Call::synchronize_device) == waits + 1);
}

TEST_CASE("what a machine cannot do is refused by name") {
  const Faults faults{{.granularity = page, .devices = 2, .peer_access = false}};
  const Device<Fake> gpu{0};
  const Device<Fake> stranger{1};
  VmmAllocator allocator{gpu};
  CHECK_REFUSED(allocator.set_access("t", stranger, Access::read), Cause::unavailable, "reach");
  CHECK_REFUSED(allocator.set_access("t", gpu, Access::read), Cause::invalid_argument, "no peer");
  CHECK_REFUSED((RawAllocation{gpu, page, {.rdma = true}}), Cause::unavailable, "RDMA");
}

}  // namespace
}  // namespace vmm::test::small
