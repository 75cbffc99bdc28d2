// The host memory behind a pause.

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <chrono>
#include <cstddef>
#include <span>
#include <thread>

#include "unit/arena_small.hpp"
#include "vmm/detail/os/host_pages.hpp"
#include "vmm/detail/quota/host_memory_ledgers.hpp"

namespace vmm::test {
namespace {

/// The bytes of these addresses that have memory behind them.
std::size_t bytes_in_core(const std::byte* data, std::size_t size) {
  const std::size_t page = detail::system_page_size();
  std::size_t bytes = 0;
  for (std::size_t at = 0; at < size; at += page) {
    unsigned char state = 0;
    if (::mincore(const_cast<std::byte*>(data + at), page, &state) == 0)
      bytes += (state & 1U) * page;
  }
  return bytes;
}

TEST_CASE("a backup takes the bytes kept and no more and gives them back after the resume") {
  SmallRig rig{{.threads = GENERATE(1U, 3U), .huge_pages = GENERATE(true, false)}};
  const Buffer buffer = rig.filled(2 * rig.window + rig.window / 4, "a", 1);
  rig.arena.pause();
  const std::span view = rig.arena.view_backup(buffer.data(), buffer.size());
  CHECK(same_bytes(view, pattern(buffer.size(), 1)));
  CHECK(bytes_in_core(view.data(), 3 * rig.window) == buffer.size());
  CHECK(rig.faults.bytes(Object::registration) == buffer.size());
  CHECK(rig.arena.host_bytes() == buffer.size());

  rig.arena.resume();
  CHECK(rig.arena.stats().backup_bytes == 0);
  CHECK(comes_true([&] { return rig.arena.host_bytes() == 0; }));
  CHECK(bytes_in_core(view.data(), rig.window) == 0);
  CHECK(rig.faults.live(Object::registration) == 0);
}

TEST_CASE("a backup can be read and viewed from any offset with no driver call") {
  SmallRig rig;
  const Bytes bytes = pattern(rig.window + 1000, 1);
  const Buffer buffer = rig.filled(bytes, "a");
  rig.arena.mark(byte_at(buffer.data(), 10), 1, Mark::skip);
  rig.arena.pause();
  const std::size_t calls = rig.faults.calls();

  const std::size_t at = rig.window - 3;
  CHECK(same_bytes(rig.backup_of(byte_at(buffer.data(), at), 500), {&bytes[at], 500}));
  CHECK(same_bytes(rig.arena.view_backup(byte_at(buffer.data(), 11), 99), {&bytes[11], 99}));
  CHECK(rig.arena.view_backup(byte_at(buffer.data(), at), 500).empty());
  CHECK(rig.arena.view_backup(buffer.data(), 20).empty());
  CHECK_REFUSED(rig.backup_of(buffer.data(), 20), Cause::invalid_state, "did not keep");
  CHECK(rig.faults.calls() == calls);
}

TEST_CASE("a retained backup stays where it was and holds what the last pause saved") {
  SmallRig rig;
  const bool retain = GENERATE(true, false);
  const Buffer buffer = rig.filled(rig.window / 2, "a", 1);
  const auto view = [&] { return rig.arena.view_retained_backup(buffer.data(), buffer.size()); };
  rig.arena.prepare();
  CHECK(view().empty());
  rig.arena.pause();
  const std::span paused = view();
  rig.arena.configure("a", {.retain = retain});
  rig.arena.resume();
  upload(rig.gpu, buffer, 2);

  CHECK(rig.arena.view_backup(buffer.data(), 1).empty());
  CHECK(view().data() == (retain ? paused.data() : nullptr));
  if (retain) CHECK(same_bytes(view(), pattern(buffer.size(), 1)));
  rig.arena.pause();
  CHECK(same_bytes(view(), pattern(buffer.size(), 2)));
}

TEST_CASE("a pause after prepare pins nothing and saves what was written since") {
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.window + rig.page, "a", 1);
  const Stream stream{rig.gpu};
  {
    const Gate gate{stream};
    CHECK(rig.arena.prepare("a").saved_bytes == 0);
    CHECK(gate.is_closed());
  }
  CHECK(rig.arena.stats().backup_bytes == buffer.size());
  CHECK(rig.arena.view_backup(buffer.data(), 1).empty());
  upload(rig.gpu, buffer, 2);

  rig.faults.fail_all(Call::register_host);
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.gpu, buffer, 2));
}

TEST_CASE("a retained backup is used again until it is dropped") {
  SmallRig rig;
  rig.arena.configure("a", {.retain = true});
  const Buffer buffer = rig.arena.allocate(rig.page, "a");
  for (std::uint64_t seed = 1; seed <= 3; ++seed) {
    upload(rig.gpu, buffer, seed);
    rig.arena.pause();
    rig.arena.drop_backups();
    rig.arena.resume();
    CHECK(holds(rig.gpu, buffer, seed));
    CHECK(rig.arena.stats().backup_bytes == rig.page);
  }
  CHECK(rig.faults.calls(Call::register_host) == 1);
  rig.arena.drop_backups("a");
  CHECK(rig.arena.stats().backup_bytes == 0);
  CHECK(rig.arena.host_bytes() == 0);
}

TEST_CASE("a frozen tag whose backup was dropped is saved again") {
  SmallRig rig;
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  rig.arena.freeze("a");
  rig.arena.pause();
  rig.arena.resume();
  rig.arena.drop_backups();
  CHECK(rig.arena.pause().saved_bytes == rig.page);
  CHECK(rig.has_saved(buffer, 1));
}

TEST_CASE("other processes see a backup that is still being unpinned as a cache") {
  std::atomic<bool> may_unpin = false;
  SmallRig rig;
  const Buffer buffer = rig.filled(8 * SmallRig::window, "a", 1);
  rig.arena.pause();
  rig.faults.before(Call::unregister_host, [&] { may_unpin.wait(false); });
  rig.arena.resume();

  const detail::HostMemoryTopics topics;
  const detail::HostMemoryLedgers cached{topics.cached, detail::host_memory_limits()};
  CHECK(cached.total(0) >= buffer.size());
  CHECK(rig.arena.stats().backup_bytes == 0);
  may_unpin = true;
  may_unpin.notify_all();
  CHECK(comes_true([&] { return rig.arena.host_bytes() == 0; }));
}

TEST_CASE("an offload under a new cap waits for a backup that is still being unpinned") {
  SmallRig rig;
  const Buffer resumed = rig.filled(8 * SmallRig::window, "a", 1);
  const Buffer offloaded = rig.filled(rig.page, "b", 2);
  rig.arena.pause("a");
  rig.faults.before(Call::unregister_host,
                    [] { std::this_thread::sleep_for(std::chrono::milliseconds{20}); });
  rig.arena.resume("a");
  rig.arena.set_max_host_bytes(rig.page);
  rig.arena.offload("b");
  CHECK(rig.arena.host_bytes() == rig.page);
  CHECK(holds(rig.gpu, offloaded, 2));
}

TEST_CASE("a pause over the host cap fails with everything resident") {
  SmallRig rig{{.max_host_bytes = 3 * small::page}};
  const Buffer a = rig.filled(2 * rig.page, "a", 1);
  const Buffer b = rig.filled(2 * rig.page, "b", 2);
  const Stats before = rig.arena.stats();
  CHECK_OUT_OF(rig.arena.pause(), Resource::host, "the cap on backups");
  CHECK_OUT_OF(rig.arena.prepare(), Resource::host);
  CHECK(rig.arena.stats() == before);

  // Memory that is on its way back makes room for the next pause.
  for (const char* tag : {"a", "b", "a"}) {
    rig.arena.pause(tag);
    rig.arena.resume(tag);
  }
  rig.arena.set_max_host_bytes(4 * rig.page);
  rig.arena.pause();
  CHECK(rig.has_saved(a, 1));
  CHECK(rig.has_saved(b, 2));
}

TEST_CASE("backups on their way back are not used again under a cap that has been lowered") {
  for (int attempt = 0; attempt < 50; ++attempt) {  // The pause races with the background thread.
    SmallRig rig;
    const Buffer large = rig.filled(8 * rig.page, "spills", 1);
    rig.arena.pause();
    rig.arena.resume();
    const Buffer small = rig.arena.allocate(rig.page, "stays on the host");
    rig.arena.set_max_host_bytes(4 * rig.page);
    rig.arena.configure("spills", {.storage = Storage::spill});
    rig.arena.pause();
    REQUIRE(rig.arena.host_bytes() == rig.page);
  }
}

TEST_CASE("host memory that runs out halfway through a pause leaves everything resident") {
  SmallRig rig;
  const Buffer buffer = rig.filled(3 * rig.window, "a", 1);
  const Stats before = rig.arena.stats();
  rig.faults.fail_nth(Call::register_host, 2);
  CHECK_OUT_OF(rig.arena.pause(), Resource::host, "host memory");
  CHECK(rig.faults.calls(Call::unmap) == 0);
  CHECK(rig.arena.stats() == before);
  CHECK(holds(rig.gpu, buffer, 1));
  CHECK(comes_true([&] { return rig.arena.host_bytes() == 0; }));
}

TEST_CASE("change detection forgets its digests when a pause is cut short") {
  SmallRig rig;
  rig.arena.configure("a", {.detect_changes = true});
  const Buffer buffer = rig.filled(rig.page, "a", 1);
  rig.arena.pause();
  rig.arena.resume();
  upload(rig.gpu, buffer, 2);
  rig.faults.fail_nth(Call::copy, 1);
  CHECK_THROWS_AS(rig.arena.pause(), Error);
  rig.arena.pause();
  CHECK(rig.has_saved(buffer, 2));
}

TEST_CASE("backup pages prefer the NUMA node that they are given") {
  const auto policy_of = [](const detail::HostPages& pages, unsigned long& nodes) {
    int mode = -1;
    std::array<unsigned long, 16> mask{};
    ::syscall(SYS_get_mempolicy, &mode, mask.data(), 64 * mask.size(), pages.data(), MPOL_F_ADDR);
    nodes = mask[0];
    return mode;
  };
  unsigned long nodes = 0;
  const int usual = policy_of(detail::HostPages{1}, nodes);
  if (usual < 0) SKIP("this kernel shows no memory policy");
  CHECK(usual == MPOL_DEFAULT);
  unsigned node = 0;
  REQUIRE(::syscall(SYS_getcpu, nullptr, &node, nullptr) == 0);
  CHECK(policy_of(detail::HostPages{1, static_cast<int>(node)}, nodes) == MPOL_PREFERRED);
  CHECK(nodes == 1UL << node);
}

TEST_CASE("the retained backup of freed memory goes while the tag is resident") {
  SmallRig rig;
  rig.arena.configure("a", {.retain = true});
  const Stream stream{rig.gpu};
  Buffer tiny = rig.filled(1000, "a", 1);
  Buffer in_stream_order = rig.arena.allocate_async(2 * SmallRig::window, stream, "a");
  auto growable = rig.arena.allocate_growable(2 * SmallRig::window, "a");
  growable.resize(2 * SmallRig::window);
  const Buffer kept = rig.filled(small::page, "a", 2);
  rig.arena.pause();
  rig.arena.resume();

  const Gate busy{stream};
  rig.arena.deallocate_async(std::move(in_stream_order), stream);
  rig.arena.deallocate_async(std::move(tiny), stream);
  growable.resize(SmallRig::window, Wait::none);
  CHECK(rig.arena.stats().backup_bytes == SmallRig::window + small::page);
}

TEST_CASE("freeing other buffers never ends a view of a retained backup") {
  SmallRig rig;
  rig.arena.configure("a", {.retain = true});
  const Buffer viewed = rig.filled(256, "a", 1);
  Buffer neighbour = rig.filled(1024, "a", 2);
  rig.arena.pause();
  rig.arena.resume();
  const auto view = rig.arena.view_retained_backup(viewed.data(), viewed.size());
  for (int i = 0; i < 3; ++i) {
    neighbour.reset();
    neighbour = rig.arena.allocate(1024, "a");
  }
  CHECK(rig.arena.view_retained_backup(viewed.data(), viewed.size()).data() == view.data());
  CHECK(same_bytes(Bytes{view.begin(), view.end()}, pattern(256, 1)));
}

}  // namespace
}  // namespace vmm::test
