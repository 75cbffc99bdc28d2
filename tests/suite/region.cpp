#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstddef>

#include "support/bytes.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "support/work.hpp"
#include "vmm/region.hpp"
#include "vmm/stream.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a region commits the chunks that a range touches and charges each once") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  const Quota quota;
  {
    Region region{gpu, 8 * page, {.chunk_size = page, .quota = quota}};
    CHECK(quota.used() == 0);
    region.commit(2 * page - 1, 2);
    CHECK(region.committed_bytes() == 2 * page);
    CHECK(region.is_committed(page, 2 * page));
    CHECK_FALSE(region.is_committed(page, 2 * page + 1));

    upload(gpu, byte_at(region.data(), page), 4_KiB, 1);
    region.commit(0, 4 * page);
    CHECK(holds(gpu, byte_at(region.data(), page), 4_KiB, 1));
    CHECK(quota.used() == 4 * page);

    region.decommit(2 * page, 6 * page);
    CHECK(quota.used() == 2 * page);
    CHECK(holds(gpu, byte_at(region.data(), page), 4_KiB, 1));
  }
  CHECK(quota.used() == 0);
}

TEST_CASE("a region that is no multiple of its chunks commits and decommits whole") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  Region region{gpu, 3 * page, {.chunk_size = 2 * page}};
  region.commit();
  CHECK(region.size() == (DefaultBackend::needs_equal_chunks ? 4 : 3) * page);
  CHECK(region.committed_bytes() == region.size());
  region.decommit(2 * page, region.size() - 2 * page);
  CHECK(region.committed_bytes() == 2 * page);
  region.decommit();
  CHECK(region.committed_bytes() == 0);
}

TEST_CASE("a region refuses bad ranges and changes nothing") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  Region region{gpu, 4 * page, {.chunk_size = 2 * page, .quota = Quota{3 * page}}};
  region.commit(0, 1);

  CHECK_REFUSED(region.commit(4 * page, 1), Cause::invalid_argument, "outside");
  CHECK_REFUSED(region.commit(2, unlimited), Cause::invalid_argument, "outside");
  CHECK_REFUSED(region.decommit(0, page), Cause::invalid_argument, "not aligned");
  CHECK_REFUSED(region.decommit(page, 3 * page), Cause::invalid_argument, "not aligned");
  CHECK_OUT_OF(region.commit(), Resource::quota);
  CHECK(region.committed_bytes() == 2 * page);

  CHECK_REFUSED((Region{gpu, page, {.chunk_size = 4_KiB}}), Cause::invalid_argument, "chunk_size");
  CHECK_OUT_OF((Region{gpu, unlimited}), Resource::address_space, "overflows");
  Region empty{gpu, 0};
  empty.commit();
  empty.decommit();
  CHECK(empty.data() == nullptr);
}

TEST_CASE("a region waits for running work before it gives memory back") {
  const auto gpu = open_device();
  const Stream stream{gpu};
  const Checker checker;
  const auto keep_busy = [&](Region<DefaultBackend>& region) {
    region.commit();
    upload(gpu, region.data(), 4_KiB, 1);
    delay(stream, std::chrono::milliseconds{20});
    checker.check(stream, region.data(), 4_KiB, 1);
  };
  {
    Region region{gpu, 1};
    keep_busy(region);
    region.decommit();
    CHECK(checker.finished() == 1);
    keep_busy(region);
  }
  CHECK(checker.finished() == 2);
  CHECK(checker.mismatches() == 0);
}

TEST_CASE("aliased chunks share memory that lives until the last of them goes") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  const Quota quota;
  Region view{gpu, 2 * page, {.chunk_size = page, .quota = quota}};
  {
    Region source{gpu, 2 * page, {.chunk_size = page, .quota = quota}};
    source.commit(page, page);
    CHECK_REFUSED(view.alias(0, source, 0, 2 * page), Cause::invalid_argument, "not committed");
    CHECK_REFUSED(view.alias(0, Region{gpu, 2 * page}, 0, 2 * page), Cause::invalid_argument,
                  "cannot replace");
    view.alias(0, source, page, page);
    upload(gpu, byte_at(source.data(), page), 4_KiB, 1);
    CHECK(quota.used() == page);
  }
  CHECK(holds(gpu, view.data(), 4_KiB, 1));
  CHECK(quota.used() == page);
  view.decommit();
  CHECK(quota.used() == 0);
}

}  // namespace
}  // namespace vmm::test
