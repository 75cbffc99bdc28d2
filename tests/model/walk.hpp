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

  static const std::array<Move, 19>& moves() {
    static constexpr std::array<Move, 19> all{{{"allocate", 15, &Walk::allocate},
                                               {"free", 6, &Walk::free},
                                               {"write", 10, &Walk::write},
                                               {"load", 7, &Walk::load},
                                               {"touch the file", 1, &Walk::touch_file},
                                               {"grow or shrink", 8, &Walk::grow},
                                               {"mark", 6, &Walk::mark},
                                               {"freeze", 2, &Walk::freeze},
                                               {"unfreeze", 5, &Walk::unfreeze},
                                               {"configure", 4, &Walk::configure},
                                               {"prepare", 1, &Walk::prepare},
                                               {"save ahead", 3, &Walk::save_ahead},
                                               {"release", 4, &Walk::release},
                                               {"move backups", 2, &Walk::move_backups},
                                               {"pause", 4, &Walk::pause},
                                               {"resume", 13, &Walk::resume},
                                               {"swap", 3, &Walk::swap},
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
        .storage = one_in(8) ? static_cast<Storage>(pick(3)) : Storage::host};
    if (!attempt([&] { rig.arena.configure(tag.name, options); })) return;
    tag.contents = options.contents;
    tag.retains = options.retain || options.detect_changes || tag.contents == Contents::frozen;
    tag.frozen = tag.frozen && tag.contents == Contents::frozen;
  }

  void prepare(Tag& tag) {
    attempt([&] { rig.arena.prepare(tag.name); });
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

  void pause(Tag& tag) { switch_over(&tag, nullptr); }
  void resume(Tag& tag) { switch_over(nullptr, &tag); }
  void swap(Tag& out) {
    Tag& in = tags.at((static_cast<std::size_t>(&out - tags.data()) + 1 + pick(2)) % 3);
    switch_over(&out, &in);
    check_bytes(in);
  }

  Report call_for(const Tag* out, const Tag* in, bool async) {
    PausableArena<Fake>& arena = rig.arena;
    if (in == nullptr) return async ? arena.pause_async(out->name).wait() : arena.pause(out->name);
    if (out == nullptr) return async ? arena.resume_async(in->name).wait() : arena.resume(in->name);
    return async ? arena.swap_async(out->name, in->name).wait() : arena.swap(out->name, in->name);
  }

  void switch_over(Tag* out, Tag* in) {
    const Stats leaving = out != nullptr ? rig.arena.stats(out->name) : Stats{};
    const Stats coming = in != nullptr && in->paused ? rig.arena.stats(in->name) : Stats{};
    const bool async = one_in(4);
    Report report;
    // Three failures at most, of which a limit may be one.
    const std::size_t failures = quota.limit() == unlimited ? 3 : 2;
    if (!attempt([&] { report = call_for(out, in, async); }, failures)) return recover(out, in);

    if (out != nullptr) {
      expect(report.released_bytes == (out->used ? leaving.resident_bytes : 0),
             "a pause releases all that the tag had");
      if (out->paused && leaving.resident_bytes != 0)
        out->frozen = out->contents == Contents::frozen;
      out->pause();
    }
    if (in == nullptr || !in->paused) return;
    expect(in->stranded || report.restored_bytes == coming.paused_bytes,
           "a resume takes what stats foretold");
    const Stats now = rig.arena.stats(in->name);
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
    if (one_in(3)) rig.arena.drop_backups(tag.name);
  }

  void set_limits(Tag& /*unused*/) {
    const std::size_t tight = detail::excess(quota.used() + pick(4) * rig.page, rig.page);
    quota.set_limit(one_in(2) ? unlimited : tight);
    host_is_capped = one_in(6);
    rig.arena.set_max_host_bytes(host_is_capped ? pick(64_KiB) : unlimited);
    rig.arena.set_max_cached_bytes(one_in(4) ? pick(2) * rig.page : unlimited);
  }
};

}  // namespace vmm::test::model
