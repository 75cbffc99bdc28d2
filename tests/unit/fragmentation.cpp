#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <utility>

#include "small.hpp"
#include "support/bytes.hpp"
#include "support/errors.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test::small {
namespace {

/// The pages that live buffers touch, or 0 if two of them overlap.
std::size_t pages_touched(const std::map<std::uintptr_t, Buffer>& live) {
  std::size_t pages = 0;
  std::uintptr_t end = 0;
  for (const auto& [address, buffer] : live) {
    if (address < end) return 0;
    const std::size_t first = std::max(address / page, detail::divide_up(end, page));
    end = address + buffer.size();
    pages += detail::divide_up(end, page) - first;
  }
  return pages;
}

TEST_CASE("a request that fits the quota beside the pages in use always succeeds") {
  constexpr std::size_t limit = 48;
  const Faults faults{small_machine};
  {
    const Device<Fake> gpu;
    VmmAllocator allocator{gpu, {.quota = Quota{limit * page}}};
    const std::array streams{Stream{gpu}, Stream{gpu}, Stream{gpu}};
    std::mt19937_64 random{1};
    std::map<std::uintptr_t, Buffer> live;
    std::size_t live_bytes = 0;
    for (int step = 0; step < 4000; ++step) {
      const auto& stream = streams.at(random() % streams.size());
      const std::size_t size = 1 + random() % (std::size_t{256} << (random() % 13));
      const char* tag = random() % 3 == 0 ? "a" : "b";
      if (random() % 16 != 0 && pages_touched(live) + detail::divide_up(size, page) <= limit) {
        Buffer buffer = random() % 4 == 0 ? allocator.allocate(size, tag)
                                          : allocator.allocate_async(size, stream, tag);
        live_bytes += size;
        live[detail::address_of(buffer.data())] = std::move(buffer);
        REQUIRE(pages_touched(live) != 0);
      } else if (!live.empty()) {
        auto entry =
            live.extract(std::next(live.begin(), static_cast<long>(random() % live.size())));
        const void* last = byte_at(entry.mapped().data(), entry.mapped().size() - 1);
        REQUIRE(faults.access(last) == Access::read_write);
        REQUIRE(allocator.find(last).value().data == entry.mapped().data());
        live_bytes -= entry.mapped().size();
        if (random() % 8 != 0) allocator.deallocate_async(std::move(entry.mapped()), stream);
      }
      REQUIRE(allocator.stats().live_bytes == live_bytes);
      REQUIRE(allocator.stats().resident_bytes == faults.bytes(Object::handle));
    }
    allocator.trim();
    CHECK(allocator.stats().resident_bytes == pages_touched(live) * page);
  }
  CHECK_BLANK(faults.leaks());
}

}  // namespace
}  // namespace vmm::test::small
