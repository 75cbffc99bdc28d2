#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <random>
#include <vector>

#include "vmm/detail/allocator/block_table.hpp"
#include "vmm/detail/allocator/size_bins.hpp"
#include "vmm/detail/base/range.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a range map agrees with an array and joins equal neighbours") {
  std::mt19937_64 random{1};
  detail::RangeMap<int> map;
  std::vector<int> wanted(32);
  for (int step = 0; step < 500; ++step) {
    const std::size_t begin = random() % 32;
    const std::size_t end = begin + random() % (33 - begin);
    const auto value = static_cast<int>(random() % 3);
    map.assign({begin, end}, value);
    std::fill(wanted.data() + begin, wanted.data() + end, value);

    std::vector<int> got;
    map.for_each({0, 32}, [&](detail::Range part, int there) {
      REQUIRE((got.empty() || got.back() != there));
      got.insert(got.end(), part.size(), there);
    });
    REQUIRE(got == wanted);
  }
}

TEST_CASE("subtracting ranges agrees with subtracting bits") {
  const auto ranges_of = [](unsigned bits) {
    std::vector<detail::Range> ranges;
    for (std::size_t i = 0; i < 6; ++i) {
      if ((bits >> i & 1U) != 0) detail::append(ranges, {i, i + 1});
    }
    return ranges;
  };
  for (unsigned whole = 0; whole < 64; ++whole) {
    for (unsigned holes = 0; holes < 64; ++holes) {
      REQUIRE(detail::subtract(ranges_of(whole), ranges_of(holes)) == ranges_of(whole & ~holes));
    }
  }
}

TEST_CASE("the table of live blocks finds exactly those that were not erased") {
  std::mt19937_64 random{2};
  std::vector<detail::Block> blocks(500);
  std::vector<bool> present(blocks.size());
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    blocks[i].data = reinterpret_cast<std::byte*>((i + 1) * detail::buffer_alignment);
  }
  detail::BlockTable table;
  for (int step = 0; step < 10'000; ++step) {
    const std::size_t i = random() % blocks.size();
    REQUIRE(table.find(blocks[i].data) == (present[i] ? &blocks[i] : nullptr));
    table.reserve_one();
    present[i] ? table.erase(blocks[i]) : table.insert(blocks[i]);
    present[i].flip();
  }
}

TEST_CASE("size bins give a block that is large enough and close to the best") {
  std::mt19937_64 random{3};
  const auto any_size = [&] { return 256 * (1 + random() % (std::size_t{1} << (random() % 52))); };
  std::vector<detail::Block> blocks(200);
  detail::SizeBins bins;
  for (detail::Block& block : blocks) {
    block.size = any_size();
    bins.add(block);
  }
  for (detail::Block& leaving : blocks) {
    const std::size_t size = any_size();
    std::size_t best = unlimited;
    for (const detail::Block& block : blocks) {
      if (block.size >= size) best = std::min(best, block.size);
    }
    const detail::Block* fit = bins.fit(size);
    REQUIRE((fit != nullptr) == (best != unlimited));
    if (fit != nullptr) CHECK((fit->size >= size && fit->size - best <= best / 32));
    bins.remove(leaving);
    leaving.size = 0;
  }
  CHECK(bins.empty());
}

}  // namespace
}  // namespace vmm::test
