#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "model/subject.hpp"

namespace vmm::test::model {

/// Random operations, each on the arena and on its reference.
class Walk : public Subject {
 public:
  using Subject::Subject;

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

  static const std::array<Move, 14>& moves() {
    static constexpr std::array<Move, 14> all{{{"allocate", 17, &Walk::allocate},
                                               {"free", 8, &Walk::free},
                                               {"write", 17, &Walk::write},
                                               {"grow or shrink", 10, &Walk::grow},
                                               {"mark", 8, &Walk::mark},
                                               {"freeze", 2, &Walk::freeze},
                                               {"unfreeze", 5, &Walk::unfreeze},
                                               {"configure", 4, &Walk::configure},
                                               {"prepare", 1, &Walk::prepare},
                                               {"pause", 5, &Walk::pause},
                                               {"resume", 13, &Walk::resume},
                                               {"swap", 3, &Walk::swap},
                                               {"trim", 3, &Walk::trim},
                                               {"set limits", 4, &Walk::set_limits}}};
    return all;
  }

  std::list<Item>::iterator any_item(Tag& tag) {
    if (tag.items.empty()) return tag.items.end();
    return std::next(tag.items.begin(), static_cast<std::ptrdiff_t>(pick(tag.items.size())));
  }

  template <class Use>
  void with_a_probe(Tag& tag, Use use) {
    const auto item = any_item(tag);
    if (item != tag.items.end()) use(*item, item->probes.at(pick(item->probes.size())));
  }

  void* disown(const Item& item) {
    if (auto entry = growables_.extract(item.data)) {
      static_cast<void>(std::move(entry.mapped()).into_buffer().release());
    }
    return item.data;
  }

  void fill(const Item& item, Probe& probe) {
    const std::uint64_t seed = next_seed();
    probe.bytes = one_in(4)   ? Bytes(probe.size, static_cast<std::byte>(seed % 3))
                  : one_in(2) ? weight_bytes(probe.size, seed)
                              : pattern(probe.size, seed);
    rig.gpu.copy(item.data + probe.offset, probe.bytes.data(), probe.size);
  }

  /// Mostly short, and sometimes long enough to pack.
  std::size_t probe_size() { return 2 + pick(one_in(8) ? 30_KiB : 1_KiB); }

  void allocate(Tag& tag) {
    if (!tag.is_writable()) return expect_refusal([&] { return rig.arena.allocate(1, tag.name); });
    if (tag.items.size() == 4) return free(tag);
    Item item;
    if (!(one_in(4) ? make_growable(tag, item) : make_fixed(tag, item))) return;
    tag.used = true;
    const std::size_t extent = item.size != 0 ? item.size : growable_pages * rig.page;
    // What lies between the probes is seldom kept, since that costs time and shows nothing.
    if (extent >= rig.page && !one_in(8)) {
      rig.arena.mark(item.data, extent, Mark::skip);
      for (const Probe& p : item.probes) rig.arena.mark(item.data + p.offset, p.size, p.mark);
    }
    for (Probe& probe : item.probes) {
      if (probe.committed) fill(item, probe);
    }
    tag.items.push_back(std::move(item));
  }

  bool make_fixed(const Tag& tag, Item& item) {
    const std::size_t head = probe_size();
    const std::size_t tail = probe_size();
    item.size = one_in(3) ? rig.page + tail / 2 : head + tail;
    item.probes = {{0, head}, {item.size - tail, tail}};
    const bool ordered = one_in(2);
    const Stream<Fake>& stream = streams_.at(pick(2));
    const bool done = attempt([&] {
      Buffer buffer = ordered ? rig.arena.allocate_async(item.size, stream, tag.name)
                              : rig.arena.allocate(item.size, tag.name);
      item.data = static_cast<std::byte*>(buffer.release());
    });
    if (ordered) stream.synchronize();
    return done;
  }

  bool make_growable(const Tag& tag, Item& item) {
    for (const std::size_t n : {std::size_t{0}, growable_pages - 2, growable_pages - 1}) {
      item.probes.push_back({n * rig.page + pick(100), probe_size(), false});
    }
    return attempt([&] {
      auto growable = rig.arena.allocate_growable(growable_pages * rig.page, tag.name);
      item.data = static_cast<std::byte*>(growable.data());
      growables_[item.data] = std::move(growable);
    });
  }

  void free(Tag& tag) {
    const auto item = any_item(tag);
    if (item == tag.items.end()) return;
    const Stream<Fake>& stream = streams_.at(pick(2));
    const bool ordered = one_in(2);
    // If the memory were reused or unmapped too early, this write would show.
    if (Probe& probe = item->probes[0]; ordered && tag.is_writable() && probe.committed) {
      const std::uint64_t seed = next_seed();
      if (one_in(8)) delay(stream, std::chrono::microseconds{300});
      write_pattern(stream, item->data + probe.offset, probe.size, seed);
      probe.bytes = pattern(probe.size, seed);
    }
    if (!attempt([&] {
          ordered ? rig.arena.deallocate_async(item->data, stream)
                  : rig.arena.deallocate(item->data);
        })) {
      return stream.synchronize();
    }
    disown(*item);
    tag.items.erase(item);
  }

  void write(Tag& tag) {
    with_a_probe(tag, [&](const Item& item, Probe& probe) {
      if (tag.is_writable() && probe.committed) fill(item, probe);
    });
  }

  void grow(Tag& tag) {
    const auto item =
        std::ranges::find_if(tag.items, [](const Item& other) { return other.size == 0; });
    if (item == tag.items.end()) return;
    Probe& probe = item->probes.at(pick(item->probes.size()));
    GrowableBuffer<Fake>& growable = growables_.at(item->data);
    const std::size_t start = probe.offset / rig.page * rig.page;
    if (probe.committed) {
      if (!attempt([&] { growable.decommit(start, rig.page); })) return;
      probe.committed = false;
      probe.bytes.clear();
    } else if (!tag.is_writable()) {
      expect_refusal([&] { growable.commit(start, 1); });
    } else if (attempt([&] { growable.commit(start, 1); })) {
      probe.committed = true;
      fill(*item, probe);
    }
  }

  void mark(Tag& tag) {
    with_a_probe(tag, [&](const Item& item, Probe& probe) {
      const Mark mark = std::array{Mark::inherit, Mark::keep, Mark::skip}.at(pick(3));
      const auto call = [&] { rig.arena.mark(item.data + probe.offset, probe.size, mark); };
      if (!tag.is_writable()) return expect_refusal(call);
      call();
      probe.mark = mark;
    });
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
      if (out->stranded && leaving.resident_bytes != 0)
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

  /// Into a second window.
  static constexpr std::size_t growable_pages = 34;

  std::array<Stream<Fake>, 2> streams_{Stream{rig.gpu}, Stream{rig.gpu}};
  std::map<const std::byte*, GrowableBuffer<Fake>> growables_;
};

}  // namespace vmm::test::model
