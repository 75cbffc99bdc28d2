// Fails each heap allocation, thread start, mmap and file call of each public operation in turn.

#include <sys/stat.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "support/bytes.hpp"
#include "system_faults/interpose.hpp"
#include "vmm/vmm.hpp"

namespace vmm::test {
namespace {

/// Not `Faulty`, whose own records need the heap.
struct TinyHost : Host {
  static constexpr std::size_t page = 64_KiB;
  static std::size_t granularity(Context /*unused*/) { return page; }
};

constexpr std::size_t tiny_page = TinyHost::page;

/// Tag "a" is resident, with a buffer of each kind. Tag "b" is paused if the operation needs it.
struct Stage {
  Stage(const TagOptions& options, bool with_sleeper) {
    if (with_sleeper) {
      arena.configure("b", options);
      sleeper = arena.allocate(1000, "b");
      upload(gpu, sleeper, 4);
      arena.pause();
    }
    arena.configure("a", options);
    small = arena.allocate(1000, "a");
    large = arena.allocate(tiny_page, "a");
    growable = arena.allocate_growable(4 * tiny_page, "a");
    growable.resize(2 * tiny_page);
    arena.mark(byte_at(large.data(), 1000), tiny_page - 1000, Mark::skip);
    arena.mark(byte_at(growable.data(), 1000), 4 * tiny_page - 1000, Mark::skip);
    upload(gpu, small, 1);
    gpu.fill(large.data(), std::byte{2}, 1000);
    upload(gpu, growable.data(), 1000, 3);
  }

  void check_bytes() {
    const auto read = [&](const void* data) {
      Bytes bytes(1000);
      if (!arena.is_paused(arena.find(data).value().tag)) return download(gpu, data, 1000);
      arena.read_backup(bytes.data(), data, 1000);
      return bytes;
    };
    if (small) CHECK(same_bytes(read(small.data()), pattern(1000, 1)));
    if (large) CHECK(same_bytes(read(large.data()), Bytes(1000, std::byte{2})));
    CHECK(same_bytes(read(growable.data()), pattern(1000, 3)));
    if (sleeper) CHECK(same_bytes(read(sleeper.data()), pattern(1000, 4)));
  }

  void deallocate(Buffer& buffer) {
    arena.deallocate(buffer.data());
    static_cast<void>(buffer.release());
  }

  Device<TinyHost> gpu;
  Quota quota;
  PausableArena<TinyHost> arena{gpu, {.quota = quota, .threads = 2}};
  Stream<TinyHost> stream{gpu};
  Stream<TinyHost> other_stream{gpu};
  Buffer small;
  Buffer large;
  Buffer sleeper;
  Buffer extra;
  GrowableBuffer<TinyHost> growable;
  std::optional<Transfer<TinyHost>> transfer;
};

struct PublicCall {
  const char* name;
  void (*run)(Stage&);
  void (*before)(Stage&) = [](Stage&) {};
  bool needs_sleeper = false;
};

void put_to_sleep(Stage& s) { s.arena.pause("a"); }
void make_tight(Stage& s) { s.quota.set_limit(s.quota.used()); }
void offload_a(Stage& s) { s.arena.offload("a"); }
void allow_overflow(Stage& s) {
  s.arena.configure("a", {.overflow = true});
  make_tight(s);
}
void make_shareable(Stage& s) {
  s.arena.set_properties("shared", {.shareable = true});
  s.extra = s.arena.allocate(1, "shared");
}
void hold_for_a_graph(Stage& s) {
  Host::begin_capture(s.stream);
  s.arena.deallocate_async(std::move(s.large), s.stream);
  Host::end_capture(s.stream);
}

void acquire_the_sleeper(Stage& s) {
  Residency residency{s.arena};
  residency.add("a", "a");
  residency.add("b", "b");
  residency.acquire_streamed("b").wait();
}
void pause_in_a_group(Stage& s) {
  PausableArena other{s.gpu};
  const Buffer shard = other.allocate(1, "a");
  ArenaGroup<TinyHost>{{&s.arena, &other}}.pause("a");
}

constexpr PublicCall allocator_calls[] = {
    {"make an arena", [](Stage& s) { const PausableArena arena{s.gpu}; }},
    {"allocate small", [](Stage& s) { s.extra = s.arena.allocate(1, "new"); }},
    {"allocate large", [](Stage& s) { s.extra = s.arena.allocate(tiny_page, "a"); }},
    {"allocate_async",
     [](Stage& s) { s.extra = s.arena.allocate_async(tiny_page, s.stream, "a"); }},
    {"allocate under pressure", [](Stage& s) { s.extra = s.arena.allocate(1, "new"); },
     [](Stage& s) {
       s.arena.deallocate_async(std::move(s.large), s.stream);
       make_tight(s);
     }},
    {"allocate_growable", [](Stage& s) { s.extra = s.arena.allocate_growable(1).into_buffer(); }},
    {"deallocate small", [](Stage& s) { s.deallocate(s.small); }},
    {"deallocate large", [](Stage& s) { s.deallocate(s.large); }},
    {"deallocate paused", [](Stage& s) { s.deallocate(s.small); }, put_to_sleep},
    {"destroy a buffer", [](Stage& s) { s.large.reset(); }},
    {"deallocate_async", [](Stage& s) { s.arena.deallocate_async(std::move(s.small), s.stream); },
     [](Stage& s) { s.arena.record_use(s.small.data(), s.other_stream); }},
    {"record_use", [](Stage& s) { s.arena.record_use(s.small.data(), s.stream); }},
    {"release_held", [](Stage& s) { s.arena.release_held(); }, hold_for_a_graph},
    {"trim", [](Stage& s) { s.arena.trim(); },
     [](Stage& s) { s.arena.deallocate_async(std::move(s.large), s.stream); }},
    {"grow", [](Stage& s) { s.growable.resize(4 * tiny_page); }},
    {"shrink", [](Stage& s) { s.growable.resize(tiny_page); }},
    {"shrink paused", [](Stage& s) { s.growable.resize(tiny_page); }, put_to_sleep},
    {"commit_ahead",
     [](Stage& s) {
       s.growable.commit_ahead(tiny_page);
       s.growable.decommit(2 * tiny_page, tiny_page);
     }},
    {"alias", [](Stage& s) { s.growable.alias(tiny_page, s.growable, 0, tiny_page); }},
    {"export and import",
     [](Stage& s) { const ImportedBuffer imported{s.gpu, s.arena.export_buffer(s.extra.data())}; },
     make_shareable},
    {"settings",
     [](Stage& s) {
       s.arena.set_limit("new", 1);
       s.arena.set_properties("newer", {.shareable = true});
       s.arena.set_max_cached_bytes(0);
       s.arena.configure("a", {.retain = true});
     }},
    {"queries",
     [](Stage& s) {
       static_cast<void>(s.arena.to_json() + s.arena.find(s.small.data()).value().tag +
                         s.arena.options("a").directory);
     }},
    {"mark", [](Stage& s) { s.arena.mark(s.small.data(), 10, Mark::keep); }},
    {"move_buffer", [](Stage& s) { s.arena.move_buffer(s.large.data(), "new"); }},
    {"pause in a group", pause_in_a_group},
    {"acquire", acquire_the_sleeper, make_tight, true},
    {"freeze", [](Stage& s) { s.arena.freeze("a"); }},
    {"unfreeze", [](Stage& s) { s.arena.unfreeze("a"); }, [](Stage& s) { s.arena.freeze("a"); }},
    {"drop_backups", [](Stage& s) { s.arena.drop_backups(); }, [](Stage& s) { s.arena.prepare(); }},
    {"prepare", [](Stage& s) { s.arena.prepare(); }},
    {"prepare_release", [](Stage& s) { s.arena.prepare_release("a", 1); }},
    {"pause_async", [](Stage& s) { s.arena.pause_async().wait(); }},
    {"resume_async", [](Stage& s) { s.arena.resume_async("a", {s.large.data()}).wait(); },
     put_to_sleep},
    {"block", [](Stage& s) { s.transfer->block(s.stream, s.large); },
     [](Stage& s) { s.transfer.emplace(s.arena.resume_async()).wait(); }},
    {"swap", [](Stage& s) { s.arena.swap("a", "b"); }, make_tight, true}};

constexpr PublicCall offload_calls[] = {
    {"offload", offload_a},
    {"bring back", [](Stage& s) { s.arena.resume("a"); }, offload_a},
    {"pause what is offloaded", put_to_sleep, offload_a},
    {"prepare_offload",
     [](Stage& s) {
       s.arena.prepare_offload("a", 1);
       s.arena.drop_backups();
     }},
    {"view_offloaded",
     [](Stage& s) { static_cast<void>(s.arena.view_offloaded(s.large.data(), 1)); }, offload_a},
    {"overflow", [](Stage& s) { s.extra = s.arena.allocate(tiny_page, "a"); }, allow_overflow}};

constexpr PublicCall backup_calls[] = {{"pause", put_to_sleep},
                                       {"resume", [](Stage& s) { s.arena.resume(); }, put_to_sleep},
                                       {"read_backup",
                                        [](Stage& s) {
                                          std::byte byte{};
                                          s.arena.read_backup(&byte, s.small.data(), 1);
                                        },
                                        put_to_sleep}};

/// Descriptors, mappings of device memory or of backups, and blocks of device memory.
std::array<std::size_t, 3> held_by_the_process() {
  std::array<std::size_t, 3> counts{};
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    ++counts[0];
    struct stat status{};
    if (std::filesystem::read_symlink(entry).string().starts_with("/memfd:vmm") &&
        ::stat(entry.path().c_str(), &status) == 0) {
      counts[2] += static_cast<std::size_t>(status.st_blocks);
    }
  }
  std::ifstream maps{"/proc/self/smaps"};
  for (std::string line; std::getline(maps, line);) {
    // Only the library keeps its mappings from children.
    if (line.starts_with("VmFlags:") && line.find(" dc") != std::string::npos) ++counts[1];
  }
  return counts;
}

/// Returns whether the operation got as far as its `n`th use of the service.
bool try_failing(Service service, std::size_t n, const PublicCall& call,
                 const TagOptions& options) {
  INFO(call.name << ", failing use " << n);
  Stage stage{options, call.needs_sleeper};
  call.before(stage);
  const Stats before = stage.arena.stats();
  bool threw = true;
  fail_nth_use(service, n);
  try {
    call.run(stage);
    threw = false;
  } catch (const std::bad_alloc&) {
    // As is right for the heap.
  } catch (const Error&) {
    // As is right for the rest.
  }
  const bool failed = stop_failing();
  REQUIRE((failed || !threw));

  stage.check_bytes();
  if (threw) {
    const Stats after = stage.arena.stats();
    CHECK(after.live_buffers == before.live_buffers);
    CHECK(after.offloaded_bytes == before.offloaded_bytes);
    if (!call.needs_sleeper) {
      CHECK(after.paused_bytes == before.paused_bytes);
      CHECK(after.backup_bytes == before.backup_bytes);
      CHECK(after.disk_bytes == before.disk_bytes);
    }
    call.run(stage);
  }
  stage.quota.set_limit(unlimited);
  stage.arena.resume();
  stage.check_bytes();

  for (Buffer* buffer : {&stage.small, &stage.large, &stage.sleeper, &stage.extra}) buffer->reset();
  stage.growable = {};
  stage.arena.release_held();
  stage.arena.pause();  // Which waits for all frees, and for background commits.
  CHECK(stage.quota.used() == 0);
  const Stats left = stage.arena.stats();
  CHECK(left.live_bytes + left.paused_bytes + left.reserved_bytes + left.backup_bytes +
            left.offloaded_bytes ==
        0);
  return failed;
}

void sweep_system(std::span<const PublicCall> calls, const TagOptions& options) {
  const Service service = GENERATE(Service::heap, Service::thread, Service::mmap, Service::file);
  CAPTURE(service);
  static_cast<void>(Device<TinyHost>{});
  const auto before = held_by_the_process();
  std::size_t failures = 0;
  for (const PublicCall& call : calls) {
    for (std::size_t n = 1; try_failing(service, n, call, options); ++n) ++failures;
    INFO(call.name);
    CHECK(held_by_the_process() == before);
  }
  CHECK(failures != 0);
}

TEST_CASE("no operation loses or leaks anything when the system refuses it") {
  sweep_system(allocator_calls, {});
}

TEST_CASE("offloading loses nothing when the system refuses") { sweep_system(offload_calls, {}); }

TEST_CASE("a plain backup loses nothing when the system refuses") {
  sweep_system(backup_calls, {});
}

TEST_CASE("a frozen and packed backup on disk loses nothing when the system refuses") {
  sweep_system(
      backup_calls,
      {.contents = Contents::frozen, .pack = true, .verify = true, .storage = Storage::disk});
}

}  // namespace
}  // namespace vmm::test
