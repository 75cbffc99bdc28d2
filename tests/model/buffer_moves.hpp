#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <list>
#include <map>
#include <utility>

#include "model/subject.hpp"
#include "support/temporary_file.hpp"

namespace vmm::test::model {

/// The operations of a `Walk` that are about one buffer.
class BufferMoves : public Subject {
 public:
  using Subject::Subject;

 protected:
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

  void load(Tag& tag) {
    with_a_probe(tag, [&](const Item& item, Probe& probe) {
      if (!probe.committed) return;
      const std::size_t offset = pick(in_file_.size() - probe.size);
      const auto call = [&] {
        rig.arena.load(item.data + probe.offset, probe.size,
                       {.path = file_.path(), .offset = offset, .immutable = true});
      };
      if (!tag.is_writable()) return expect_refusal(call);
      probe.bytes = attempt(call) ? slice(in_file_, offset, probe.size) : Bytes{};
    });
  }

  /// Writes the bytes that it has, so a pause must stop relying on it and a resume can go on.
  void touch_file(Tag& /*unused*/) { file_.overwrite(0, slice(in_file_, 0, 1)); }

 private:
  /// Into a second window.
  static constexpr std::size_t growable_pages = 34;

  std::array<Stream<Fake>, 2> streams_{Stream{rig.gpu}, Stream{rig.gpu}};
  std::map<const std::byte*, GrowableBuffer<Fake>> growables_;
  const Bytes in_file_ = weight_bytes(64_KiB, 1);
  const TemporaryFile file_{in_file_};
};

}  // namespace vmm::test::model
