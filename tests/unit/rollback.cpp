#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <exception>
#include <functional>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "small.hpp"
#include "support/bytes.hpp"
#include "support/errors.hpp"
#include "vmm/imported_buffer.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test::small {
namespace {

constexpr SweepOptions one_failure{.machine = small_machine};
constexpr SweepOptions two_failures{.machine = small_machine, .second_within = 6};

TEST_CASE("a failed commit leaves a region as it was and works later") {
  sweep(two_failures, [](Trial& trial) {
    const Device<Fake> gpu;
    const Quota quota;
    Region region{gpu, 6 * page, {.chunk_size = page, .quota = quota}};
    region.set_access(Device<Fake>{1}, Access::read);
    region.commit(2 * page, page);
    upload(gpu, byte_at(region.data(), 2 * page), 256, 1);
    if (!trial.attempt([&] { region.commit(); })) {
      CHECK(region.committed_bytes() == page);
      CHECK(quota.used() == page);
      CHECK(trial.faults.live(Object::mapping) == 1);
      region.commit();
    }
    CHECK(quota.used() == 6 * page);
    CHECK(holds(gpu, byte_at(region.data(), 2 * page), 256, 1));
  });
}

TEST_CASE("a failed decommit keeps every byte") {
  sweep(one_failure, [](Trial& trial) {
    const Device<Fake> gpu;
    Region region{gpu, 3 * page, {.chunk_size = page}};
    region.commit();
    upload(gpu, region, 1);
    if (!trial.attempt([&] { region.decommit(); })) {
      CHECK(holds(gpu, region, 1));
      region.decommit();
    }
    CHECK(trial.faults.live(Object::mapping) == 0);
  });
}

TEST_CASE("chunks that a failed rollback left unmapped are mapped by the next commit") {
  Faults faults{small_machine};
  const Device<Fake> gpu;
  Region region{gpu, 2 * page, {.chunk_size = page}};
  region.commit();
  upload(gpu, region, 1);
  faults.fail_nth(Call::unmap, 2);
  faults.fail_nth(Call::map, 1);
  CHECK_REFUSED(region.decommit(), Cause::driver, "injected");
  CHECK_FALSE(region.is_committed(0, page));
  region.commit();
  CHECK(holds(gpu, region, 1));
}

TEST_CASE("memory that could not be given back is handed out only if it is mapped") {
  for (const bool from_heap : {true, false}) {
    sweep(two_failures, [&](Trial& trial) {
      const Device<Fake> gpu;
      VmmAllocator allocator{gpu};
      const Stream stream{gpu};
      const std::size_t size = from_heap ? 3 * page : chunk + page;
      allocator.deallocate_async(
          from_heap ? allocator.allocate_async(size, stream) : allocator.allocate(size), stream);
      stream.synchronize();
      trial.attempt([&] { allocator.trim(); });

      Buffer again = allocator.allocate_async(size, stream);
      CHECK(trial.faults.access(again.data()) == Access::read_write);
      CHECK(trial.faults.access(byte_at(again.data(), size - 1)) == Access::read_write);
      again.reset();
      allocator.release_held();
      allocator.trim();
      CHECK(allocator.stats() == Stats{});
    });
  }
}

TEST_CASE("a failed alias leaves the old pages in place") {
  sweep(one_failure, [](Trial& trial) {
    const Device<Fake> gpu;
    VmmAllocator allocator{gpu};
    GrowableBuffer source = allocator.allocate_growable(3 * page);
    GrowableBuffer view = allocator.allocate_growable(3 * page);
    source.resize(3 * page);
    view.resize(2 * page);
    upload(gpu, source, 1);
    upload(gpu, view, 2);
    const Stats before = allocator.stats();
    if (!trial.attempt([&] { view.alias(0, source, 0, 3 * page); })) {
      CHECK(holds(gpu, view, 2));
      CHECK(allocator.stats() == before);
      view.alias(0, source, 0, 3 * page);
    }
    CHECK(holds(gpu, view.data(), 3 * page, 1));
    CHECK(allocator.stats().resident_bytes == 3 * page);
  });
}

TEST_CASE("a failed allocation changes no counter and works later") {
  for (const std::size_t size : {std::size_t{1000}, 3 * page, 2 * chunk + page}) {
    for (const bool on_stream : {false, true}) {
      if (on_stream && size > chunk) continue;  // The heap commits page by page.
      CAPTURE(size, on_stream);
      sweep(size > chunk ? one_failure : two_failures, [&](Trial& trial) {
        const Device<Fake> gpu;
        const Quota quota;
        VmmAllocator allocator{gpu, {.quota = quota}};
        Buffer buffer;
        const auto allocate = [&] {
          buffer = on_stream ? allocator.allocate_async(size, nullptr) : allocator.allocate(size);
        };
        if (!trial.attempt(allocate)) {
          CHECK(allocator.stats() == Stats{});
          CHECK(quota.used() == 0);
          allocate();
        }
        CHECK(trial.faults.bytes(Object::mapping) == quota.used());
        CHECK(trial.faults.access(byte_at(buffer.data(), size - 1)) == Access::read_write);
      });
    }
  }
}

TEST_CASE("a failed free on a stream leaves the buffer with its owner") {
  sweep(one_failure, [](Trial& trial) {
    const Device<Fake> gpu;
    VmmAllocator allocator{gpu};
    const Stream first{gpu};
    const Stream second{gpu};
    Buffer buffer = allocator.allocate_async(page, first);
    const auto free = [&] {
      allocator.record_use(buffer.data(), second);
      allocator.deallocate_async(std::move(buffer), first);
    };
    if (!trial.attempt(free)) {
      CHECK(allocator.find(buffer.data()));
      free();
    }
    gpu.synchronize();
    CHECK(allocator.trim() == page);
  });
}

TEST_CASE("a destructor reports a failure and the memory can be had back") {
  sweep(one_failure, [](Trial& trial) {
    const Reports reports;
    const Device<Fake> gpu{0, reports.options()};
    VmmAllocator allocator{gpu};
    Buffer small = allocator.allocate(1000);
    Buffer large = allocator.allocate(page);
    CHECK(trial.attempt([&] {
      small.reset();
      large.reset();
    }));
    CHECK(reports.messages().size() == trial.faults.injected());
    allocator.release_held();
    allocator.trim();
    CHECK(allocator.stats() == Stats{});
  });
}

TEST_CASE("the error handler runs under no lock of an allocator") {
  sweep(two_failures, [](Trial& trial) {
    std::optional<VmmAllocator<Fake>> allocator;
    std::vector<Stats> seen;
    const auto on_error = [&](const std::exception&) { seen.push_back(allocator->stats()); };
    const Device<Fake> gpu{0, {.on_error = on_error}};
    allocator.emplace(gpu);
    Buffer small = allocator->allocate(1000);
    Buffer large = allocator->allocate(page);
    CHECK(trial.attempt([&] {
      small.reset();
      large.reset();
    }));
    CHECK(seen.size() == trial.faults.injected());
    allocator->release_held();
  });
}

TEST_CASE("the error handler runs under no lock of a region and may throw") {
  Faults faults{small_machine};
  std::function<void()> commit_again;
  std::size_t reports = 0;
  const Device<Fake> gpu{0, {.on_error = [&](const std::exception& error) {
                           CHECK(dynamic_cast<const Error*>(&error) != nullptr);
                           ++reports;
                           commit_again();
                           throw std::runtime_error("from the handler");
                         }}};
  Region region{gpu, 3 * page, {.chunk_size = page}};
  commit_again = [&] { region.commit(2 * page, page); };
  region.commit(0, 2 * page);
  faults.fail_nth(Call::release, 1);
  faults.fail_nth(Call::release, 2);
  region.decommit(0, 2 * page);
  CHECK(reports == 2);
  CHECK(region.committed_bytes() == page);
}

TEST_CASE("an allocator's destructor leaks nothing that it can try again for") {
  sweep(one_failure, [](Trial& trial) {
    const Device<Fake> gpu;
    const Quota quota;
    VmmAllocator allocator{gpu, {.quota = quota}};
    static_cast<void>(allocator.allocate(page).release());
    allocator.deallocate_async(allocator.allocate_async(2 * page, nullptr), nullptr);
    CHECK(trial.attempt([&] { allocator = VmmAllocator{gpu}; }));
    CHECK(quota.used() == 0);
  });
}

TEST_CASE("a failed export or import leaves nothing behind") {
  sweep(one_failure, [](Trial& trial) {
    const Device<Fake> gpu;
    VmmAllocator allocator{gpu};
    allocator.set_properties(default_tag, {.shareable = true});
    Buffer buffer;
    std::optional<ImportedBuffer<Fake>> imported;
    const auto share = [&] {
      if (!buffer) buffer = allocator.allocate(chunk + page);
      imported.emplace(gpu, allocator.export_buffer(buffer.data()));
    };
    if (!trial.attempt(share)) {
      CHECK(trial.faults.bytes(Object::handle) == buffer.size());
      share();
    }
    upload(gpu, byte_at(buffer.data(), chunk - 100), 200, 1);
    CHECK(holds(gpu, byte_at(imported->data(), chunk - 100), 200, 1));
  });
}

TEST_CASE("a failed grant leaves every chunk with its old rights") {
  sweep(one_failure, [](Trial& trial) {
    const Device<Fake> peer{1};
    VmmAllocator allocator{Device<Fake>{0}};
    const Buffer one = allocator.allocate(page);
    const Buffer two = allocator.allocate_async(2 * page, nullptr);
    const bool granted =
        trial.attempt([&] { allocator.set_access(default_tag, peer, Access::read); });
    const Buffer later = allocator.allocate(page);
    for (const Buffer* buffer : {&one, &two, &later}) {
      CHECK(trial.faults.access(buffer->data(), 1) == (granted ? Access::read : Access::none));
    }
  });
}

}  // namespace
}  // namespace vmm::test::small
