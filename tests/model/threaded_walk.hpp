#pragma once

// Random operations by several threads on the same tags. Every tag keeps its contents, so whatever
// the order, each thread knows what its own buffers must hold.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <random>
#include <shared_mutex>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "model/subject.hpp"

namespace vmm::test::model {

/// The arena that the threads share.
struct SharedArena {
  static constexpr std::array names{"a", "b", "c"};

  SharedArena() {
    for (const char* name : names) rig.arena.configure(name, {});
  }

  const Quota quota;
  WatchedRig<DefaultBackend> rig{{.quota = quota, .threads = 1},
                                 device_is_host ? small_machine : Machine{}};
  /// A user's one duty: to queue no work on a tag while it is paused, prepared, moved, frozen or
  /// unfrozen. Work holds this alone. Those calls share it, so they do race with each other and
  /// with all other calls.
  std::array<std::shared_mutex, names.size()> no_work;

  std::atomic<std::size_t> refusals{0};
  std::atomic<std::size_t> shortages{0};
  std::atomic<std::size_t> comparisons{0};
};

/// One thread's operations, and the buffers that it owns.
class ThreadedWalk {
 public:
  ThreadedWalk(SharedArena& shared, std::uint64_t seed) : shared_(shared), random_(seed) {}

  const char* last_move = "";

  void step() {
    static constexpr std::array<Move, 13> moves{{{"allocate", 14, &ThreadedWalk::allocate},
                                                 {"free", 4, &ThreadedWalk::free},
                                                 {"commit or decommit", 12, &ThreadedWalk::commit},
                                                 {"alias", 12, &ThreadedWalk::alias},
                                                 {"write", 12, &ThreadedWalk::write},
                                                 {"read", 11, &ThreadedWalk::check_bytes},
                                                 {"pause", 4, &ThreadedWalk::pause},
                                                 {"resume", 11, &ThreadedWalk::resume},
                                                 {"offload", 3, &ThreadedWalk::offload},
                                                 {"swap", 2, &ThreadedWalk::swap},
                                                 {"configure", 7, &ThreadedWalk::configure},
                                                 {"limit", 4, &ThreadedWalk::set_limits},
                                                 {"maintain", 4, &ThreadedWalk::maintain}}};
    std::size_t lot = pick(100);
    const Move* move = moves.data();
    for (; lot >= move->percent; ++move) lot -= move->percent;
    last_move = move->name;
    try {
      (this->*move->make)(pick(owned_.size()));
    } catch (const OutOfMemory&) {
      ++shared_.shortages;
    } catch (const Error& error) {
      if (!is_refusal_by_state(error)) throw;
      ++shared_.refusals;
    }
  }

  /// On the device, or in the backups of a paused tag.
  void check_bytes(std::size_t tag) {
    const std::unique_lock working{shared_.no_work.at(tag)};
    for (const Probe& probe : probes(tag)) {
      if (*probe.seed == unwritten) continue;
      const Bytes got = read(tag, probe.data);
      if (got.empty()) continue;
      const Comparison same = same_bytes(got, contents(*probe.seed));
      if (!same) throw std::logic_error{same.difference};
      ++shared_.comparisons;
    }
  }

  /// What this thread adds to a tag's `live_buffers` and `live_bytes`.
  [[nodiscard]] Stats live(std::size_t tag) const {
    const Owned& owned = owned_.at(tag);
    Stats stats{.live_buffers = owned.buffers.size() + owned.views.size()};
    for (const Fixed& fixed : owned.buffers) stats.live_bytes += fixed.buffer.size();
    for (const View& view : owned.views) {
      for (const Seed& seed : view.pages) stats.live_bytes += seed ? page() : 0;
    }
    return stats;
  }

 private:
  using Fake = Faulty<DefaultBackend>;
  /// What some memory holds. Aliases share one.
  using Seed = std::shared_ptr<std::uint64_t>;

  static constexpr std::uint64_t unwritten = 0;
  static constexpr std::size_t probe_size = 1_KiB;
  static constexpr std::size_t view_pages = 3;

  struct Move {
    const char* name;
    std::size_t percent;
    void (ThreadedWalk::*make)(std::size_t tag);
  };
  struct Fixed {
    Buffer buffer;
    Seed seed;
  };
  struct View {
    GrowableBuffer<Fake> buffer;
    std::array<Seed, view_pages> pages = {};  ///< Null where none is committed.
  };
  struct Owned {
    std::vector<Fixed> buffers;
    std::vector<View> views;
  };
  struct Probe {
    void* data;
    std::uint64_t* seed;
  };

  static bool is_refusal_by_state(const Error& error) {
    const std::string_view text = error.what();
    return error.cause() == Cause::invalid_state &&
           (text.ends_with("is paused") || text.ends_with("is frozen"));
  }
  static const char* name(std::size_t tag) { return SharedArena::names.at(tag); }
  static Bytes contents(std::uint64_t seed) { return pattern(probe_size, seed); }
  static Seed new_memory() { return std::make_shared<std::uint64_t>(unwritten); }

  std::size_t pick(std::size_t count) { return random_() % count; }
  bool one_in(std::size_t count) { return pick(count) == 0; }
  [[nodiscard]] PausableArena<Fake>& arena() const { return shared_.rig.arena; }
  [[nodiscard]] std::size_t page() const { return shared_.rig.page; }

  std::vector<Probe> probes(std::size_t tag) {
    std::vector<Probe> all;
    for (Fixed& fixed : owned_.at(tag).buffers)
      all.push_back({fixed.buffer.data(), fixed.seed.get()});
    for (View& view : owned_.at(tag).views) {
      for (std::size_t i = 0; i < view_pages; ++i) {
        const Seed& seed = view.pages.at(i);
        if (seed) all.push_back({byte_at(view.buffer.data(), i * page()), seed.get()});
      }
    }
    return all;
  }

  /// Empty if a swap that could neither go on nor go back has left the tag paused but not all
  /// saved.
  Bytes read(std::size_t tag, const void* data) {
    if (arena().is_paused(name(tag))) {
      try {
        return shared_.rig.backup_of(data, probe_size);
      } catch (const Error& error) {
        expect(error.cause() == Cause::invalid_state, "only the tag's state keeps a backup unread");
        if (arena().is_paused(name(tag))) {
          expect(arena().stats(name(tag)).resident_bytes != 0, "a paused tag is wholly saved");
          return {};
        }
      }
    }
    return download(shared_.rig.gpu, data, probe_size);
  }

  void allocate(std::size_t tag) {
    Owned& owned = owned_.at(tag);
    if (owned.views.size() < 2 && one_in(2)) {
      return owned.views.push_back({arena().allocate_growable(view_pages * page(), name(tag))});
    }
    if (owned.buffers.size() == 3) return free(tag);
    const std::size_t size = probe_size + pick(one_in(4) ? 2 * page() : 4_KiB);
    Buffer buffer = one_in(2) ? arena().allocate_async(size, stream_, name(tag))
                              : arena().allocate(size, name(tag));
    stream_.synchronize();
    owned.buffers.push_back({std::move(buffer), new_memory()});
  }

  void free(std::size_t tag) {
    Owned& owned = owned_.at(tag);
    Buffer buffer;
    if (!owned.views.empty() && one_in(3)) {
      buffer = std::move(owned.views.front().buffer).into_buffer();
      owned.views.erase(owned.views.begin());
    } else if (!owned.buffers.empty()) {
      buffer = std::move(owned.buffers.front().buffer);
      owned.buffers.erase(owned.buffers.begin());
    }
    if (one_in(2)) arena().deallocate_async(std::move(buffer), stream_);
  }

  void commit(std::size_t tag) {
    std::vector<View>& views = owned_.at(tag).views;
    if (views.empty()) return;
    View& view = views.at(pick(views.size()));
    const std::size_t i = pick(view_pages);
    if (!view.pages.at(i)) {
      view.buffer.commit(i * page(), page());
      view.pages.at(i) = new_memory();
    } else if (one_in(2)) {
      view.buffer.decommit(i * page(), page());
      view.pages.at(i) = nullptr;
    }
  }

  void alias(std::size_t tag) {
    std::vector<View>& views = owned_.at(tag).views;
    if (views.empty()) return;
    View& to = views.at(pick(views.size()));
    const View& from = views.at(pick(views.size()));
    const std::size_t i = pick(view_pages);
    const std::size_t j = pick(view_pages);
    if (!from.pages.at(j)) return;
    to.buffer.alias(i * page(), from.buffer, j * page(), page());
    to.pages.at(i) = from.pages.at(j);
  }

  void write(std::size_t tag) {
    const std::unique_lock working{shared_.no_work.at(tag)};
    if (arena().is_paused(name(tag)) || arena().is_frozen(name(tag))) return;
    for (const Probe& probe : probes(tag)) {
      if (*probe.seed != unwritten && !one_in(3)) continue;
      *probe.seed = 1 + pick(1U << 30U);
      shared_.rig.gpu.copy(probe.data, contents(*probe.seed).data(), probe_size);
      if (one_in(3)) load_again(probe);
    }
  }

  /// It writes the bytes that are there, so a failure leaves them known.
  void load_again(const Probe& probe) {
    const auto read_seed = [seed = *probe.seed](std::uint64_t offset, std::span<std::byte> to) {
      std::copy_n(contents(seed).data() + offset, to.size(), to.data());
    };
    arena().load(probe.data, probe_size, {"seed", 0, read_seed});
  }

  void pause(std::size_t tag) {
    if (one_in(3)) {
      const std::array no_work{std::shared_lock{shared_.no_work[0]},
                               std::shared_lock{shared_.no_work[1]},
                               std::shared_lock{shared_.no_work[2]}};
      arena().pause();
    } else {
      const std::shared_lock no_work{shared_.no_work.at(tag)};
      if (one_in(3)) return static_cast<void>(arena().release(name(tag), pick(3 * page())));
      one_in(2) ? arena().pause(name(tag)) : arena().pause_async(name(tag)).wait();
    }
  }

  void resume(std::size_t tag) {
    const Tags tags = one_in(2) ? Tags::all() : Tags{name(tag)};
    if (one_in(3)) {
      const std::shared_lock no_work{shared_.no_work.at(tag)};
      arena().resume(name(tag));
    } else {
      one_in(2) ? arena().resume_with(tags, {.keep_offloaded = true})
                : arena().resume_async(tags).wait();
    }
  }

  [[nodiscard]] bool can_offload() const { return shared_.rig.gpu.capabilities().offloading; }

  void offload(std::size_t tag) {
    if (!can_offload()) return;
    const std::size_t bytes = pick(4 * page());
    if (one_in(3)) return arena().prepare_offload(name(tag), bytes);
    const std::shared_lock no_work{shared_.no_work.at(tag)};
    arena().offload(name(tag), bytes);
  }

  void swap(std::size_t tag) {
    const std::shared_lock no_work{shared_.no_work.at(tag)};
    arena().swap(name(tag), name((tag + 1) % owned_.size()));
  }

  void configure(std::size_t tag) {
    const std::shared_lock no_work{shared_.no_work.at(tag)};
    if (one_in(6)) return arena().freeze(name(tag));
    if (one_in(3)) return arena().unfreeze(name(tag));
    arena().configure(name(tag),
                      {.contents = one_in(6) ? Contents::frozen : Contents::keep,
                       .retain = one_in(2),
                       .detect_changes = one_in(6),
                       .pack = one_in(6),
                       .verify = one_in(6),
                       .storage = one_in(3) ? static_cast<Storage>(pick(3)) : Storage::host,
                       .overflow = can_offload() && one_in(4)});
  }

  void set_limits(std::size_t /*tag*/) {
    const bool lifts_all = !one_in(3);
    const auto limit = [&](std::size_t used) {
      return !lifts_all && one_in(3) ? detail::excess(used + pick(4) * page(), page()) : unlimited;
    };
    shared_.quota.set_limit(limit(shared_.quota.used()));
    for (const char* each : SharedArena::names) {
      arena().set_limit(each, limit(arena().stats(each).resident_bytes));
    }
    arena().set_max_host_bytes(limit(arena().host_bytes()));
    arena().set_max_cached_bytes(limit(0));
    if (lifts_all) return;
    shared_.rig.faults.fail_nth(one_in(2) ? Call::create : Call::register_host, 1 + pick(8));
  }

  /// With packing, `prepare` reads the buffers to learn how much host memory they will need.
  void prepare(std::size_t tag) {
    const std::shared_lock no_work{shared_.no_work.at(tag)};
    one_in(2) ? arena().prepare(name(tag)) : arena().save_ahead(name(tag));
  }

  void maintain(std::size_t tag) {
    switch (pick(5)) {
      case 0: arena().trim(); break;
      case 1: arena().drop_backups(name(tag)); break;
      case 2: prepare(tag); break;
      case 3: arena().move_backups(name(tag), one_in(2) ? Storage::host : Storage::disk); break;
      default: expect(arena().to_json().ends_with("]}"), "the dump is whole");
    }
  }

  SharedArena& shared_;
  std::mt19937_64 random_;
  Stream<Fake> stream_{shared_.rig.gpu};
  std::array<Owned, SharedArena::names.size()> owned_;
};

}  // namespace vmm::test::model
