#include <malloc.h>

#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <string>
#include <vector>

#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

// If any of these calls took time for each pair of tags, this would not end.
TEST_CASE("an arena works with a hundred thousand tags") {
  constexpr std::size_t count = 100'000;
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.page, "used", 1);
  std::vector<std::string> names(count);

  const std::size_t heap_before = ::mallinfo2().uordblks;
  std::size_t lookups_right = 0;
  for (std::size_t i = 0; i < count; ++i) {
    names[i] = std::to_string(i);
    static_cast<void>(rig.arena.allocate(0, names[i]));
    if (rig.arena.is_writable(buffer.data()) && !rig.arena.find(&i)) ++lookups_right;
  }
  CHECK(lookups_right == count);
  CHECK(::mallinfo2().uordblks <= heap_before + count * 2_KiB);

  CHECK(rig.arena.pause().released_bytes == rig.page);
  CHECK(rig.arena.swap(names, "used").restored_bytes == rig.page);
  names.insert(names.end(), 2, "used");
  CHECK(rig.arena.stats(names).live_buffers == 1);
  CHECK(holds(rig.gpu, buffer, 1));
}

}  // namespace
}  // namespace vmm::test
