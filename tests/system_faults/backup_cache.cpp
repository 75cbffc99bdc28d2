// Retained backups on a machine whose memory others take.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "support/bytes.hpp"
#include "support/comes_true.hpp"
#include "support/temporary_file.hpp"
#include "system_faults/interpose.hpp"
#include "vmm/vmm.hpp"

namespace vmm::test {
namespace {

using HostArena = PausableArena<Host>;

constexpr std::size_t machine_size = 256_MiB;
constexpr std::size_t headroom = 64_MiB;
constexpr std::size_t low_mark = headroom + machine_size / 8;

/// While this lives, the kernel seems to say that what an arena's backups leave of some host memory
/// is available.
class SimulatedMachine {
 public:
  SimulatedMachine(const HostArena& arena, std::size_t memory) : arena_(arena), memory_(memory) {
    const std::lock_guard lock{mutex};
    write();
    current = this;
    home = ::getpid();
    replace_meminfo(path().c_str(), [] {
      if (::getpid() != home) return;  // A child reads what its parent last saw.
      const std::lock_guard reading{mutex};
      if (current != nullptr) current->write();
    });
  }
  SimulatedMachine(const SimulatedMachine&) = delete;
  SimulatedMachine& operator=(const SimulatedMachine&) = delete;
  ~SimulatedMachine() {
    const std::lock_guard lock{mutex};
    current = nullptr;
    replace_meminfo(nullptr);
  }

  void set_memory(std::size_t bytes) {
    const std::lock_guard lock{mutex};
    memory_ = bytes;
    write();
  }

 private:
  /// It outlasts every arena, whose thread may be about to open it.
  static const std::string& path() {
    static const TemporaryFile file{{}, "vmm-meminfo"};
    return file.path();
  }

  /// In place, because the ledgers are named by the file's inode.
  void write() const {
    const std::size_t available = detail::excess(memory_, arena_.host_bytes());
    std::string text = "MemTotal: " + std::to_string(machine_size / 1024) +
                       " kB\nMemAvailable: " + std::to_string(available / 1024) + " kB\n";
    text.resize(100, ' ');
    std::fstream{path()} << text;
  }

  static inline std::mutex mutex;
  static inline const SimulatedMachine* current = nullptr;
  static inline std::atomic<pid_t> home{0};

  const HostArena& arena_;
  std::size_t memory_;
};

Buffer filled(HostArena& arena, const char* tag, std::size_t size, std::uint64_t seed) {
  Buffer buffer = arena.allocate(size, tag);
  upload(arena.device(), buffer, seed);
  return buffer;
}

void cycle(HostArena& arena) {
  arena.pause();
  arena.resume();
}

TEST_CASE("the backups of an idle process give way as far as others take the memory") {
  const auto [options, make_backups] =
      GENERATE(std::pair{TagOptions{.retain = true}, &cycle},
               std::pair{TagOptions{.detect_changes = true}, &cycle},
               std::pair{TagOptions{.contents = Contents::frozen}, &cycle},
               std::pair{TagOptions{}, +[](HostArena& arena) { arena.prepare(); }},
               std::pair{TagOptions{}, +[](HostArena& arena) { arena.save_ahead(); }});
  HostArena arena{Device<Host>{0}};
  SimulatedMachine machine{arena, low_mark + 8_MiB};
  arena.configure("a", options);
  const Buffer first = filled(arena, "a", 4_MiB, 1);
  const Buffer second = filled(arena, "a", 4_MiB, 2);
  make_backups(arena);
  CHECK(arena.host_bytes() == 8_MiB);

  machine.set_memory(low_mark + 6_MiB);
  CHECK(comes_true([&] { return arena.host_bytes() <= 4_MiB; }));
  machine.set_memory(low_mark - 1_MiB);
  CHECK(comes_true([&] { return arena.host_bytes() == 0; }));
  CHECK(arena.stats().backup_bytes == 0);

  CHECK(arena.pause().saved_bytes == 8_MiB);
  machine.set_memory(low_mark - 1_MiB);
  arena.resume();
  CHECK(arena.stats().backup_bytes == 0);
  CHECK(holds(arena.device(), first, 1));
  CHECK(holds(arena.device(), second, 2));
}

TEST_CASE("a backup that is viewed or that has the only copy does not give way") {
  HostArena arena{Device<Host>{0}};
  SimulatedMachine machine{arena, machine_size};
  for (const char* tag : {"paused", "released", "viewed", "z"})
    arena.configure(tag, {.retain = true});
  const Buffer paused = filled(arena, "paused", 2_MiB, 1);
  const Buffer gone = filled(arena, "released", 2_MiB, 2);
  const Buffer left = filled(arena, "released", 2_MiB, 3);
  const Buffer viewed = filled(arena, "viewed", 2_MiB, 4);
  const Buffer last = filled(arena, "z", 2_MiB, 5);
  cycle(arena);
  arena.pause("paused");
  arena.release("released", 1);
  const std::span<const std::byte> view = arena.view_retained_backup(viewed.data(), viewed.size());

  machine.set_memory(0);
  CHECK(comes_true([&] { return arena.stats("z").backup_bytes == 0; }));
  CHECK(comes_true([&] { return arena.host_bytes() == 6_MiB; }));
  CHECK(same_bytes(Bytes{view.begin(), view.end()}, pattern(2_MiB, 4)));
  machine.set_memory(machine_size);
  cycle(arena);
  CHECK(holds(arena.device(), paused, 1));
  CHECK(holds(arena.device(), gone, 2));
  CHECK(holds(arena.device(), left, 3));
}

/// Returns whether a new arena can pause so many bytes.
bool can_pause(std::size_t bytes) {
  HostArena arena{Device<Host>{0}};
  std::vector<Buffer> buffers(bytes /
                              2_MiB);  // Small, since `Host` checks each against the machine.
  try {
    for (Buffer& buffer : buffers) buffer = arena.allocate(2_MiB);
    arena.pause();
    return true;
  } catch (const OutOfMemory&) {
    return false;
  }
}

bool can_pause_in_a_child(std::size_t bytes) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(can_pause(bytes) ? 1 : 0);
  int status = 0;
  REQUIRE(::waitpid(child, &status, 0) == child);
  REQUIRE(WIFEXITED(status));
  return WEXITSTATUS(status) == 1;
}

TEST_CASE("a cache gives way to a pause elsewhere, unless that cannot fit even so") {
  const auto pauses = GENERATE(&can_pause, &can_pause_in_a_child);
  HostArena arena{Device<Host>{0}};
  SimulatedMachine machine{arena, low_mark + 8_MiB};
  arena.configure("a", {.retain = true});
  const Buffer buffer = filled(arena, "a", 8_MiB, 1);
  cycle(arena);
  machine.set_memory(low_mark + 8_MiB);
  const std::size_t all = low_mark + 8_MiB - headroom;
  CHECK_FALSE(pauses(all + 2_MiB));
  CHECK(arena.host_bytes() == 8_MiB);
  CHECK(pauses(all));
  CHECK(arena.host_bytes() == 0);
  CHECK(holds(arena.device(), buffer, 1));
}

TEST_CASE("a cache gives way to the layers of a streamer") {
  HostArena arena{Device<Host>{0}};
  const SimulatedMachine machine{arena, headroom + 64_MiB + 8_MiB};
  arena.configure("a", {.retain = true});
  const Buffer buffer = filled(arena, "a", 8_MiB, 1);
  cycle(arena);
  REQUIRE(arena.host_bytes() == 8_MiB);

  // Layers may take 7/8 of the room: 56 MiB beside the cache, and 63 MiB without it.
  const Bytes weights = pattern(2_MiB, 2);
  const std::vector layers(29, StreamedLayer{2_MiB, {{0, 2_MiB, weights.data()}}});
  const WeightStreamer streamer{arena, "weights", layers, {.device_bytes = 0}};
  CHECK(streamer.stats().host_bytes > 56_MiB);
  CHECK(comes_true([&] { return arena.stats("a").backup_bytes == 0; }));
}

}  // namespace
}  // namespace vmm::test
