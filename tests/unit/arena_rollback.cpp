// Fails each driver call of each operation in turn.

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "support/temporary_file.hpp"
#include "unit/arena_small.hpp"
#include "vmm/detail/codec/tile.hpp"

namespace vmm::test {
namespace {

enum class SweptKind { plain, packed, frozen, disk, detected, loaded };
enum class SweptCall {
  prepare,
  pause,
  resume,
  swap,
  freeze,
  unfreeze,
  save_ahead,
  release,
  resume_released,
  move_back,
  prepare_release,
  resume_waiting,
  offload,
  bring_back,
  pause_offloaded,
  resume_offloaded,
  resume_overflowing
};
enum class SweptForm { blocking, async };

TagOptions options_for(SweptKind kind) {
  switch (kind) {
    case SweptKind::plain:
    case SweptKind::loaded: break;
    case SweptKind::packed: return {.pack = true};
    case SweptKind::frozen: return {.contents = Contents::frozen};
    case SweptKind::disk: return {.storage = Storage::disk};
    case SweptKind::detected: return {.detect_changes = true, .verify = true};
  }
  return {};
}

/// A small buffer, and a growable one with a page in each of two windows.
class SweptTag {
 public:
  static constexpr std::size_t resident = 3 * small::page;

  SweptTag(Rig<small::Fake>& rig, const char* name, SweptKind kind) : rig_(rig), name_(name) {
    rig.arena.configure(name, options_for(kind));
    small_ = rig.arena.allocate(size, name);
    growable_ = rig.arena.allocate_growable(2 * SmallRig::window, name);
    rig.arena.mark(growable_.data(), growable_.capacity(), Mark::skip);
    for (std::size_t i = 1; i < places; ++i) {
      growable_.commit((i - 1) * SmallRig::window, 1);
      rig.arena.mark(place(i), size, Mark::inherit);
    }
    write(name[0]);
    if (kind == SweptKind::loaded) load_two_places();
  }

  /// With the bytes that they have.
  void load_two_places() {
    for (const std::size_t i : {0U, 2U}) {
      const TemporaryFile file{bytes_.at(i)};
      rig_.arena.load(place(i), size, {.path = file.path(), .immutable = true});
    }
  }

  /// The first place is too random to pack, the second packs, and the last is one value.
  void write(int seed) {
    const auto number = static_cast<std::uint64_t>(seed);
    bytes_ = {pattern(size, number), weight_bytes(size, number),
              Bytes(size, static_cast<std::byte>(seed))};
    for (std::size_t i = 0; i < places; ++i) rig_.gpu.copy(place(i), bytes_.at(i).data(), size);
  }

  [[nodiscard]] bool is_paused() const { return rig_.arena.is_paused(name_); }

  /// Wholly on the device, or wholly in the backup.
  void check() const {
    INFO("tag " << name_);
    const bool paused = is_paused();
    const Stats stats = rig_.arena.stats(name_);
    CHECK(stats.resident_bytes + stats.offloaded_bytes + stats.paused_bytes == resident);
    if (!paused) CHECK(stats.paused_bytes == 0);
    for (std::size_t i = 0; i < places; ++i) {
      CHECK(same_bytes(paused ? rig_.backup_of(place(i), size) : download(rig_.gpu, place(i), size),
                       bytes_.at(i)));
    }
  }

  void check_access(const Faults& faults) const {
    const Access access = rig_.arena.is_frozen(name_) ? Access::read : Access::read_write;
    for (std::size_t i = 0; i < places; ++i) CHECK(faults.access(place(i)) == access);
  }

 private:
  static constexpr std::size_t places = 3;
  static constexpr std::size_t size = detail::coding::tile_bytes + 256;

  [[nodiscard]] void* place(std::size_t i) const {
    return i == 0 ? small_.data() : byte_at(growable_.data(), (i - 1) * SmallRig::window);
  }

  Rig<small::Fake>& rig_;
  const char* name_;
  Buffer small_;
  GrowableBuffer<small::Fake> growable_;
  std::array<Bytes, places> bytes_;
};

/// As if another process gave back a page at each call.
void resume_waiting_for_room(PausableArena<small::Fake>& arena) {
  std::size_t limit = 0;
  arena.set_limit("a", limit);
  arena.resume_with("a", {.wait_for_room = [&] {
                      arena.set_limit("a", limit += small::page);
                      return true;
                    }});
}

void run_swept(PausableArena<small::Fake>& arena, SweptCall call, SweptForm form) {
  const bool async = form == SweptForm::async;
  switch (call) {
    case SweptCall::prepare: arena.prepare("a"); break;
    case SweptCall::pause: async ? arena.pause_async("a").wait() : arena.pause("a"); break;
    case SweptCall::resume: async ? arena.resume_async("a").wait() : arena.resume("a"); break;
    case SweptCall::swap: async ? arena.swap_async("a", "b").wait() : arena.swap("a", "b"); break;
    case SweptCall::freeze: arena.freeze("a"); break;
    case SweptCall::unfreeze: arena.unfreeze("a"); break;
    case SweptCall::save_ahead: arena.save_ahead("a"); break;
    case SweptCall::release: arena.release("a", 2 * small::page); break;
    case SweptCall::resume_released: arena.resume("a"); break;
    case SweptCall::move_back: arena.move_backups("a", Storage::host); break;
    case SweptCall::prepare_release: arena.prepare_release("a", 2 * small::page); break;
    case SweptCall::resume_waiting: resume_waiting_for_room(arena); break;
    case SweptCall::offload: arena.offload("a", 2 * small::page); break;
    case SweptCall::pause_offloaded: arena.pause("a"); break;
    case SweptCall::bring_back:
    case SweptCall::resume_offloaded:
    case SweptCall::resume_overflowing: arena.resume("a"); break;
  }
}

/// Puts tag "a" in the state that `call` starts from.
void set_up_swept(PausableArena<small::Fake>& arena, SweptCall call) {
  switch (call) {
    case SweptCall::unfreeze: arena.freeze("a"); break;
    case SweptCall::resume:
    case SweptCall::resume_waiting: arena.pause(); break;
    case SweptCall::resume_released: arena.release("a", small::page); break;
    case SweptCall::move_back:
      arena.pause();
      arena.move_backups("a", Storage::disk);
      break;
    case SweptCall::bring_back:
    case SweptCall::pause_offloaded: arena.offload("a", 2 * small::page); break;
    case SweptCall::resume_offloaded:
      arena.offload("a", 2 * small::page);
      arena.pause();
      break;
    case SweptCall::resume_overflowing:
      arena.pause();
      arena.update("a", [](TagOptions& options) { options.overflow = true; });
      arena.set_limit("a", small::page);
      break;
    default: break;
  }
}

bool leaves_paused(SweptCall call) {
  return call == SweptCall::pause || call == SweptCall::swap || call == SweptCall::release ||
         call == SweptCall::move_back || call == SweptCall::pause_offloaded;
}

void run_trial(Trial& trial, SweptKind kind, SweptCall call, SweptForm form) {
  const Quota quota{SweptTag::resident + small::page};  // Too little for both tags.
  Rig<small::Fake> rig{{.quota = quota, .threads = 1}};
  std::optional<SweptTag> b;
  if (call == SweptCall::swap) {
    b.emplace(rig, "b", kind);
    rig.arena.pause();
  }
  SweptTag a{rig, "a", kind};
  if (kind == SweptKind::detected || call == SweptCall::unfreeze) {
    rig.arena.pause("a");
    rig.arena.resume("a");
    if (kind != SweptKind::frozen) a.write(1);
  }
  set_up_swept(rig.arena, call);
  const Stats before = rig.arena.stats();
  const bool was_frozen = rig.arena.is_frozen("a");

  const bool done = trial.attempt([&] { run_swept(rig.arena, call, form); });
  CHECK(quota.used() == rig.arena.stats().resident_bytes);
  if (!done && trial.faults.injected() == 1) {
    a.check();
    if (b) {
      b->check();
      CHECK(b->is_paused());
      CHECK(quota.used() == (a.is_paused() ? 0 : SweptTag::resident));
    } else {
      CHECK(rig.arena.stats() == before);
      CHECK(rig.arena.is_frozen("a") == was_frozen);
    }
    if (!a.is_paused()) a.check_access(trial.faults);
  }

  // After an odd number of calls it tries again, and after an even one it gives up.
  if (done || trial.faults.calls() % 2 != 0) {
    // An offload whose rollback failed has paused the tag, and would now pass over it.
    if (!done && call == SweptCall::offload) rig.arena.resume("a");
    if (!done) run_swept(rig.arena, call, form);
    CHECK(a.is_paused() == leaves_paused(call));
    a.check();
    if (b) b->check();
  } else if (!a.is_paused()) {
    rig.arena.pause("a");
  }
  quota.set_limit(unlimited);
  rig.arena.set_limit("a", unlimited);
  rig.arena.resume();
  a.check();
  a.check_access(trial.faults);
  if (b) b->check();
  rig.arena.drop_backups();
  CHECK(rig.arena.host_bytes() + rig.arena.stats().backup_bytes + rig.arena.stats().disk_bytes ==
        0);
  CHECK(trial.faults.bytes(Object::mapping) == quota.used());
}

void sweep_arena(SweptKind kind, SweptCall call, SweptForm form, std::size_t second_within) {
  CAPTURE(kind, call, form);
  sweep({small_machine, second_within}, [&](Trial& trial) { run_trial(trial, kind, call, form); });
}

constexpr std::array swept_kinds{SweptKind::plain, SweptKind::packed,   SweptKind::frozen,
                                 SweptKind::disk,  SweptKind::detected, SweptKind::loaded};
constexpr std::array swept_calls{
    SweptCall::prepare,    SweptCall::pause,           SweptCall::resume,
    SweptCall::swap,       SweptCall::freeze,          SweptCall::unfreeze,
    SweptCall::save_ahead, SweptCall::release,         SweptCall::resume_released,
    SweptCall::move_back,  SweptCall::prepare_release, SweptCall::resume_waiting};
constexpr std::array offloading_calls{SweptCall::offload, SweptCall::bring_back,
                                      SweptCall::pause_offloaded, SweptCall::resume_offloaded,
                                      SweptCall::resume_overflowing};

TEST_CASE("an arena loses nothing whichever driver call fails", "[slow]") {
  const SweptKind kind = GENERATE(from_range(swept_kinds));
  for (const SweptCall call : swept_calls) sweep_arena(kind, call, SweptForm::blocking, 0);
}

TEST_CASE("offloading loses nothing whichever driver call fails", "[slow]") {
  const SweptKind kind = GENERATE(SweptKind::plain, SweptKind::frozen, SweptKind::loaded);
  for (const SweptCall call : offloading_calls) sweep_arena(kind, call, SweptForm::blocking, 0);
}

TEST_CASE("offloading loses nothing when its rollback fails too", "[slow]") {
  for (const SweptCall call : offloading_calls) {
    sweep_arena(SweptKind::plain, call, SweptForm::blocking, 4);
  }
}

TEST_CASE("a load loses nothing whichever driver call fails") {
  sweep({small_machine}, [](Trial& trial) {
    Rig<small::Fake> rig{{.threads = 1}};
    SweptTag a{rig, "a", SweptKind::plain};
    trial.attempt([&] { a.load_two_places(); });
    rig.arena.pause();
    rig.arena.resume();
    a.check();
  });
}

TEST_CASE("a transfer loses nothing whichever driver call fails") {
  sweep_arena(SweptKind::packed, SweptCall::pause, SweptForm::async, 0);
  sweep_arena(SweptKind::disk, SweptCall::resume, SweptForm::async, 0);
  sweep_arena(SweptKind::frozen, SweptCall::swap, SweptForm::async, 0);
}

TEST_CASE("an arena loses nothing when its rollback fails too", "[slow]") {
  for (const SweptCall call : swept_calls) {
    sweep_arena(SweptKind::plain, call, SweptForm::blocking, call == SweptCall::swap ? 3 : 6);
  }
}

TEST_CASE("a pause saves pages that a failed rollback had left unmapped") {
  SmallRig rig;
  GrowableBuffer growable = rig.arena.allocate_growable(2 * rig.page);
  growable.resize(2 * rig.page);
  upload(rig.gpu, growable, 1);
  rig.faults.fail_nth(Call::unmap, 2);
  rig.faults.fail_nth(Call::map, 1);
  CHECK_THROWS_AS(growable.resize(0), Error);
  REQUIRE_FALSE(rig.faults.access(growable.data()));
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.gpu, growable, 1));
}

TEST_CASE("a tag can be resumed after a freeze that could neither finish nor go back") {
  SmallRig rig;
  const Buffer a = rig.filled(rig.page, "w", 1);
  const Buffer b = rig.filled(rig.page, "w", 2);
  rig.faults.fail_nth(Call::set_access, 2);
  rig.faults.fail_nth(Call::set_access, 4);
  CHECK_THROWS_AS(rig.arena.freeze("w"), Error);
  REQUIRE(rig.faults.access(a.data()) != rig.faults.access(b.data()));
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.gpu, a, 1));
  CHECK(holds(rig.gpu, b, 2));
}

TEST_CASE("a mapping that no rollback could remove does not stand in the way of a later resume") {
  SmallRig rig;
  const Buffer buffer = rig.arena.allocate(small::page, "weights");
  upload(rig.arena.device(), buffer, 1);
  rig.arena.pause();
  rig.faults.fail_all(Call::set_access);
  rig.faults.fail_all(Call::unmap);
  CHECK_REFUSED(rig.arena.resume(), Cause::driver, "injected");
  REQUIRE(rig.faults.live(Object::mapping) == 1);
  CHECK(rig.arena.stats().resident_bytes == small::page);
  rig.faults.heal();
  rig.arena.resume();
  CHECK(holds(rig.arena.device(), buffer, 1));
  CHECK(rig.faults.live(Object::handle) == 1);
}

TEST_CASE("a page that a failed commit could not unmap can be committed later") {
  SmallRig rig;
  GrowableBuffer buffer = rig.arena.allocate_growable(small::page, "kv");
  rig.faults.fail_all(Call::set_access);
  rig.faults.fail_all(Call::unmap);
  CHECK_REFUSED(buffer.resize(small::page), Cause::driver, "injected");
  REQUIRE(rig.faults.live(Object::mapping) == 1);
  rig.faults.heal();
  buffer.resize(small::page);
  upload(rig.arena.device(), buffer, 1);
  CHECK(holds(rig.arena.device(), buffer, 1));
  CHECK(rig.faults.live(Object::handle) == 1);
}

TEST_CASE("a page that a rollback left mapped with no access is usable after a pause and resume") {
  SmallRig rig;
  GrowableBuffer buffer = rig.arena.allocate_growable(2 * small::page, "kv");
  buffer.resize(buffer.capacity());
  upload(rig.arena.device(), buffer, 1);
  rig.faults.fail_nth(Call::unmap, 2);
  rig.faults.fail_nth(Call::unmap, 3);
  rig.faults.fail_all(Call::set_access);
  CHECK_REFUSED(buffer.resize(0), Cause::driver, "injected");
  REQUIRE(rig.faults.access(buffer.data()) == Access::none);
  rig.faults.heal();
  rig.arena.pause();
  rig.arena.resume();
  CHECK(holds(rig.arena.device(), buffer, 1));
}

TEST_CASE("an arena loses nothing whichever two driver calls fail", "[.long]") {
  const SweptKind kind = GENERATE(from_range(swept_kinds));
  for (const SweptCall call : swept_calls) sweep_arena(kind, call, SweptForm::blocking, 30);
  for (const SweptCall call : offloading_calls) sweep_arena(kind, call, SweptForm::blocking, 30);
}

}  // namespace
}  // namespace vmm::test
