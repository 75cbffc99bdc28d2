// Giving memory back when the driver can make no stream or event, and can pin nothing.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <vector>

#include "support/temporary_file.hpp"
#include "unit/arena_small.hpp"

namespace vmm::test {
namespace {

/// Leaves the device no free memory, and has some calls fail for as long as it has none.
void fill_fake_device(SmallRig& rig, const std::vector<Call>& refused) {
  const std::size_t memory = rig.faults.bytes(Object::handle);
  rig.faults.set_memory(memory);
  for (const Call call : refused) {
    rig.faults.before(call, [&rig, memory, call] {
      if (rig.faults.bytes(Object::handle) < memory) return;
      const Resource resource = call == Call::register_host ? Resource::host : Resource::device;
      throw OutOfMemory(resource, "the device is full", 0, 0, 2);
    });
  }
}

void make_fake_device_roomy(SmallRig& rig) {
  rig.faults.set_memory(unlimited);
  for (const Call call : {Call::create_stream, Call::create_event, Call::register_host}) {
    rig.faults.before(call, nullptr);
  }
}

std::vector<Call> generate_refused_calls() {
  return GENERATE(std::vector{Call::create_stream}, std::vector{Call::create_event},
                  std::vector{Call::register_host},
                  std::vector{Call::create_stream, Call::create_event, Call::register_host});
}

TEST_CASE("a first pause works on a full device with any options") {
  const std::vector<Call> refused = generate_refused_calls();
  const TagOptions options =
      GENERATE(TagOptions{}, TagOptions{.detect_changes = true, .pack = true},
               TagOptions{.contents = Contents::frozen, .verify = true},
               TagOptions{.pack = true, .verify = true, .storage = Storage::disk});
  std::size_t done = 0;
  std::size_t total = 1;
  SmallRig rig{{.on_progress = [&](std::size_t so_far, std::size_t all) {
    done = so_far;
    total = all;
  }}};
  rig.arena.configure("a", options);
  const Bytes bytes = weight_bytes(SmallRig::window + 1000, 1);
  const Buffer large = rig.filled(bytes, "a");
  const Buffer tiny = rig.filled(1000, "a", 2);
  const std::size_t resident = rig.arena.stats().resident_bytes;
  fill_fake_device(rig, refused);

  CHECK(rig.arena.pause().released_bytes == resident);
  CHECK(done == total);
  CHECK(rig.faults.bytes(Object::handle) == 0);
  make_fake_device_roomy(rig);
  for (int cycle = 0; cycle < 2; ++cycle) {
    rig.arena.resume();
    CHECK(rig.has(large, bytes));
    CHECK(holds(rig.gpu, tiny, 2));
    rig.arena.pause();
  }
  CHECK(rig.faults.bytes(Object::registration) >= rig.arena.stats().backup_bytes);
  CHECK(rig.reports.messages().empty());
}

TEST_CASE("a release and a swap work on a full device") {
  const std::vector<Call> refused = generate_refused_calls();
  SmallRig rig;
  const Buffer first = rig.filled(4 * small::page, "a", 1);
  const Buffer second = rig.filled(4 * small::page, "a", 2);
  const Buffer other = rig.filled(8 * small::page, "b", 3);
  fill_fake_device(rig, refused);
  CHECK(rig.arena.release("a", 1).released_bytes == 4 * small::page);

  fill_fake_device(rig, refused);
  const Report report = rig.arena.swap("b", "a");
  CHECK(report.kept_bytes == 12 * small::page);
  CHECK(report.restored_bytes == 4 * small::page);
  CHECK(holds(rig.gpu, first, 1));
  CHECK(holds(rig.gpu, second, 2));
  CHECK(rig.has_saved(other, 3));
}

TEST_CASE("a first pause packs although no more streams can be made") {
  SmallRig rig;
  rig.arena.configure("a", {.pack = true});
  const Buffer buffer = rig.filled(weight_bytes(SmallRig::window, 1), "a");
  fill_fake_device(rig, {Call::create_stream});
  CHECK(rig.arena.pause().saved_bytes < buffer.size());
}

TEST_CASE("what came from a file is saved if a full device cannot compare it with the file") {
  SmallRig rig;
  const TemporaryFile file{pattern(4 * small::page, 1)};
  const Buffer loaded = rig.arena.allocate(4 * small::page, "a");
  const Buffer other = rig.filled(small::page, "b", 2);
  rig.arena.load(loaded.data(), loaded.size(), {file.path()});
  upload(rig.gpu, loaded, 3);
  // This pause has the streams that the load has left, so the other one has none.
  rig.arena.pause_with("b", {.confirm = [&] {
                         fill_fake_device(rig, {Call::create_stream});
                         CHECK(rig.arena.pause("a").saved_bytes == loaded.size());
                       }});
  make_fake_device_roomy(rig);
  rig.arena.resume();
  CHECK(holds(rig.gpu, loaded, 3));
}

TEST_CASE("a pause that is called off on a full device keeps even what it was to discard") {
  SmallRig rig;
  rig.arena.configure("a", {.contents = Contents::discard});
  const Buffer buffer = rig.filled(small::page, "a", 1);
  fill_fake_device(rig, {Call::create_stream});
  CHECK_THROWS_AS(rig.arena.pause_with("a", {.confirm = [] { throw Cancelled{}; }}), Cancelled);
  CHECK_FALSE(rig.arena.is_paused("a"));
  CHECK(holds(rig.gpu, buffer, 1));
}

TEST_CASE("a shareable buffer is allocated and cleared when the device has no room for a stream") {
  SmallRig rig;
  rig.faults.before(Call::create_stream,
                    [] { throw OutOfMemory(Resource::device, "the device is full", 0, 0, 2); });
  rig.arena.set_properties("a", {.shareable = true});
  const Buffer buffer = rig.arena.allocate(rig.page, "a");
  CHECK(rig.faults.calls(Call::fill) == 1);
  CHECK(rig.has(buffer, Bytes(rig.page)));
}

TEST_CASE("a pause on a full device loses nothing whichever other call fails") {
  sweep({small_machine}, [](Trial& trial) {
    trial.faults.before(Call::create_stream,
                        [] { throw OutOfMemory(Resource::device, "the device is full", 0, 0, 2); });
    Rig<small::Fake> rig;
    const Buffer buffer = rig.filled(SmallRig::window + 1000, "a", 1);
    if (!trial.attempt([&] { rig.arena.pause(); })) CHECK_FALSE(rig.arena.is_paused("a"));
    trial.faults.before(Call::create_stream, nullptr);
    rig.arena.resume();
    CHECK(holds(rig.gpu, buffer, 1));
  });
}

}  // namespace
}  // namespace vmm::test
