#pragma once

#include <array>
#include <cstddef>

#include "model/buffer_moves.hpp"

namespace vmm::test::model {

/// Random operations, each on the arena and on its reference.
class Walk : public BufferMoves {
 public:
  using BufferMoves::BufferMoves;

  const char* last_move = "";

  void step() {
    std::size_t lot = pick(100);
    const Move* move = moves().data();
    for (; lot >= move->percent; ++move) lot -= move->percent;
    last_move = move->name;
    Tag& tag = tags.at(pick(tags.size()));
    (this->*move->make)(tag);
    check_counters();
    check_bytes(tag);
  }

  /// Wakes and frees everything.
  void finish() {
    last_move = "finish";
    quota.set_limit(unlimited);
    rig.arena.resume();
    for (Tag& tag : tags) {
      tag.resume();
      check_bytes(tag);
      for (const Item& item : tag.items) rig.arena.deallocate(disown(item));
    }
    rig.gpu.synchronize();
    rig.arena.release_held();
    rig.arena.trim();
    rig.arena.drop_backups();
    expect(rig.arena.stats() == Stats{} && rig.arena.host_bytes() == 0, "nothing is left");
  }

 private:
  struct Move {
    const char* name;
    std::size_t percent;
    void (Walk::*make)(Tag&);
  };

  static const std::array<Move, 21>& moves() {
    static constexpr std::array<Move, 21> all{{{"allocate", 14, &Walk::allocate},
                                               {"free", 6, &Walk::free},
                                               {"write", 8, &Walk::write},
                                               {"load", 6, &Walk::load},
                                               {"touch the file", 1, &Walk::touch_file},
                                               {"grow or shrink", 8, &Walk::grow},
                                               {"mark", 5, &Walk::mark},
                                               {"freeze", 2, &Walk::freeze},
                                               {"unfreeze", 4, &Walk::unfreeze},
                                               {"configure", 4, &Walk::configure},
                                               {"prepare", 2, &Walk::prepare},
                                               {"save ahead", 3, &Walk::save_ahead},
                                               {"release", 4, &Walk::release},
                                               {"move backups", 2, &Walk::move_backups},
                                               {"pause", 4, &Walk::pause},
                                               {"resume", 12, &Walk::resume},
                                               {"swap", 3, &Walk::swap},
                                               {"offload", 3, &Walk::offload},
                                               {"move a range", 3, &Walk::move_range},
                                               {"trim", 2, &Walk::trim},
                                               {"set limits", 4, &Walk::set_limits}}};
    return all;
  }

  void freeze(Tag& tag) {
    if (!tag.keeps()) return expect_refusal([&] { rig.arena.freeze(tag.name); });
    if (!attempt([&] { rig.arena.freeze(tag.name); }) || !tag.used) return;
    tag.contents = Contents::frozen;
    tag.frozen = tag.retains = true;
  }

  void unfreeze(Tag& tag) {
    if (!attempt([&] { rig.arena.unfreeze(tag.name); }) || tag.contents != Contents::frozen) return;
    tag.contents = Contents::keep;
    tag.frozen = false;
  }

  void configure(Tag& tag) {
    const TagOptions options{
        .contents = one_in(2) ? Contents::keep : static_cast<Contents>(pick(5)),
        .retain = one_in(3),
        .detect_changes = one_in(4),
        .pack = one_in(3),
        .verify = one_in(4),
        .storage = one_in(8) ? static_cast<Storage>(pick(3)) : Storage::host,
        .overflow = can_offload() && one_in(3)};
    if (!attempt([&] { rig.arena.configure(tag.name, options); })) return;
    tag.contents = options.contents;
    tag.overflows = options.overflow;
    tag.retains = options.retain || options.detect_changes || tag.contents == Contents::frozen;
    tag.frozen = tag.frozen && tag.contents == Contents::frozen;
  }

  void prepare(Tag& tag) {
    const std::size_t bytes = pick(3 * rig.page);
    const bool is_whole = one_in(2);
    attempt([&] {
      is_whole ? rig.arena.prepare(tag.name) : rig.arena.prepare_release(tag.name, bytes);
    });
  }

  void save_ahead(Tag& tag) {
    attempt([&] { rig.arena.save_ahead(tag.name); });
  }

  void move_backups(Tag& tag) {
    const Storage to = one_in(2) ? Storage::host : Storage::disk;
    if (!attempt([&] { rig.arena.move_backups(tag.name, to); })) return;
    const Stats stats = rig.arena.stats(tag.name);
    expect((to == Storage::host ? stats.disk_bytes : stats.backup_bytes) == 0, "all has moved");
  }

  void release(Tag& tag) {
    const std::size_t before = rig.arena.stats(tag.name).resident_bytes;
    const std::size_t bytes = pick(3 * rig.page);
    Report report;
    const std::size_t failures = quota.limit() == unlimited ? 3 : 2;
    if (!attempt([&] { report = rig.arena.release(tag.name, bytes); }, failures)) {
      return recover(&tag, nullptr);
    }
    if (!tag.used) return;
    const std::size_t after = rig.arena.stats(tag.name).resident_bytes;
    expect(report.released_bytes == before - after, "a release reports what it gave back");
    expect(report.released_bytes >= bytes || after == 0, "a release gives back enough");
    if (tag.paused && before != 0) tag.frozen = tag.contents == Contents::frozen;
    tag.release();
  }

  [[nodiscard]] bool can_offload() const { return rig.gpu.capabilities().offloading; }

  void offload(Tag& tag) {
    if (!can_offload()) return;
    const Stats before = rig.arena.stats(tag.name);
    const std::size_t bytes = one_in(4) ? unlimited : pick(3 * rig.page);
    Report report;
    if (!attempt([&] { report = rig.arena.offload(tag.name, bytes); }, 3)) {
      return recover_from_move(tag, before);
    }
    const Stats after = rig.arena.stats(tag.name);
    expect(report.released_bytes == before.resident_bytes - after.resident_bytes,
           "an offload reports what it gave back");
    expect(
        tag.paused ? after == before : report.offloaded_bytes >= bytes || after.resident_bytes == 0,
        "an offload moves enough, and nothing of a paused tag");
  }

  void move_range(Tag& tag) {
    if (!can_offload()) return;
    with_a_probe(tag, [&](const Item& item, const Probe& probe) {
      const std::byte* data = item.data + probe.offset;
      const Location to = one_in(2) ? Location::host : Location::device;
      const auto call = [&] {
        return to == Location::host ? rig.arena.offload_range(data, probe.size)
                                    : rig.arena.resume_range(data, probe.size);
      };
      if (tag.paused) return expect_refusal(call);
      const Stats before = rig.arena.stats(tag.name);
      may_have_spares = may_have_spares || tag.retains;
      if (!attempt(call, 3)) return recover_from_move(tag, before);
      expect(!probe.committed || rig.faults.properties(data)->location == to,
             "the range has moved");
    });
  }

  void recover_from_move(Tag& tag, const Stats& before) {
    expect(rig.arena.stats(tag.name).offloaded_bytes <= before.offloaded_bytes ||
               rig.arena.is_paused(tag.name),
           "a failed move keeps no new host memory");
    if (rollback_may_have_failed && rig.arena.is_paused(tag.name) && !tag.paused) {
      tag.lose_unkept();
      tag.paused = tag.stranded = true;
    }
  }

  void pause(Tag& tag) { switch_over(&tag, nullptr); }
  void resume(Tag& tag) { switch_over(nullptr, &tag); }
  void swap(Tag& out) {
    Tag& in = tags.at((static_cast<std::size_t>(&out - tags.data()) + 1 + pick(2)) % 3);
    switch_over(&out, &in);
    check_bytes(in);
  }

  /// As if another process gave back a page each time, up to three.
  Report resume_waiting(const Tag& tag) {
    const auto give_a_page = [this, left = 3]() mutable {
      if (quota.limit() != unlimited) quota.set_limit(quota.limit() + rig.page);
      return left-- > 1;
    };
    return rig.arena.resume_with(tag.name, {.wait_for_room = give_a_page});
  }

  Report call_for(const Tag* out, const Tag* in, bool async) {
    PausableArena<Fake>& arena = rig.arena;
    if (in == nullptr) return async ? arena.pause_async(out->name).wait() : arena.pause(out->name);
    if (out == nullptr && !async && one_in(3)) return resume_waiting(*in);
    if (out == nullptr) return async ? arena.resume_async(in->name).wait() : arena.resume(in->name);
    return async ? arena.swap_async(out->name, in->name).wait() : arena.swap(out->name, in->name);
  }

  void switch_over(Tag* out, Tag* in) {
    const Stats leaving = out != nullptr ? rig.arena.stats(out->name) : Stats{};
    const Stats coming = in != nullptr ? rig.arena.stats(in->name) : Stats{};
    const bool async = one_in(4);
    Report report;
    // Three failures at most, of which a limit may be one.
    const std::size_t failures = quota.limit() == unlimited ? 3 : 2;
    may_have_spares = may_have_spares || (in != nullptr && in->retains);
    if (!attempt([&] { report = call_for(out, in, async); }, failures)) {
      if (in != nullptr && !in->paused) recover_from_move(*in, coming);
      return recover(out, in);
    }
    const bool brings_back = in != nullptr && out == nullptr && !async;
    expect(!brings_back || in->overflows || rig.arena.stats(in->name).offloaded_bytes == 0,
           "a resume brings back what was offloaded");

    if (out != nullptr) {
      expect(report.released_bytes == (out->used ? leaving.resident_bytes : 0),
             "a pause releases all that the tag had");
      if (out->paused && leaving.resident_bytes != 0)
        out->frozen = out->contents == Contents::frozen;
      // A pause leaves alone a paused tag that has only host memory.
      if (!out->paused || leaving.resident_bytes != 0 || leaving.offloaded_bytes == 0) out->pause();
    }
    if (in == nullptr || !in->paused) return;
    const Stats now = rig.arena.stats(in->name);
    expect(in->stranded || report.restored_bytes + now.offloaded_bytes ==
                               coming.paused_bytes + coming.offloaded_bytes,
           "a resume takes what stats foretold");
    expect(in->retains || now.backup_bytes + now.disk_bytes == 0, "a resume drops the backup");
    in->resume();
  }

  /// Takes from the arena which of the states that a failure allows it has chosen.
  void recover(Tag* out, Tag* in) {
    if (in != nullptr && in->paused && rollback_may_have_failed) in->stranded = true;
    if (out == nullptr) return;
    if (in != nullptr || rollback_may_have_failed) {
      out->lose_unkept();
      if (!rig.arena.is_paused(out->name)) return;
      out->stranded = out->stranded || rollback_may_have_failed;
      out->paused = true;
    }
    if (out->paused) out->frozen = rig.arena.is_frozen(out->name);
  }

  void trim(Tag& tag) {
    attempt([&] { rig.arena.trim(pick(2) * rig.page); });
    if (!one_in(3)) return;
    rig.arena.drop_backups(tag.name);
    may_have_spares = false;
  }

  void set_limits(Tag& /*unused*/) {
    const std::size_t tight = detail::excess(quota.used() + pick(4) * rig.page, rig.page);
    quota.set_limit(one_in(2) ? unlimited : tight);
    host_is_capped = one_in(6);
    rig.arena.set_max_host_bytes(host_is_capped ? pick(one_in(2) ? 64_KiB : 8 * rig.page)
                                                : unlimited);
    rig.arena.set_max_cached_bytes(one_in(4) ? pick(2) * rig.page : unlimited);
  }
};

}  // namespace vmm::test::model
