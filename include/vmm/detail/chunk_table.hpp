#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "vmm/detail/account.hpp"
#include "vmm/detail/funding.hpp"
#include "vmm/detail/mutex.hpp"
#include "vmm/detail/range.hpp"
#include "vmm/detail/rights.hpp"
#include "vmm/reservation.hpp"

namespace vmm::detail {

/// The chunks of a reservation, and the one place where driver calls are rolled back: every change
/// is all or nothing. Thread-safe, and queries never wait for the driver. It does not wait for the
/// device either: callers see to it that no work uses what is unmapped.
///
///     absent --commit--> mapped --unmap--> unmapped --evict--> evicted
///                          ^-------------------'-----restore------'
///
/// A range stands for the chunks that it touches.
template <Backend B>
class ChunkTable {
 public:
  /// `chunk_size` is a multiple of the granularity. The last chunk may be shorter.
  ChunkTable(const Device<B>& device, std::size_t size, std::size_t chunk_size,
             MemoryProperties properties, Funding funding, Rights<B> rights)
      : device_(device),
        reservation_(device, B::needs_equal_chunks ? round_up(size, chunk_size) : size),
        chunk_size_(chunk_size),
        properties_(properties),
        funding_(std::move(funding)),
        rights_(std::move(rights)) {}
  ChunkTable(const ChunkTable&) = delete;
  ChunkTable& operator=(const ChunkTable&) = delete;

  /// Waits once for all chunks. If that is refused, each mapping tries for itself.
  ~ChunkTable() {
    device_.quietly([&] {
      if (is_mapped_anywhere()) rights_.settle();
      for (auto& entry : slots_) entry.second.mapping.unmap(Wait::none);
    });
  }

  [[nodiscard]] std::byte* data() const noexcept {
    return static_cast<std::byte*>(reservation_.data());
  }
  [[nodiscard]] std::size_t size() const noexcept { return reservation_.size(); }
  [[nodiscard]] std::size_t chunk_size() const noexcept { return chunk_size_; }
  [[nodiscard]] Range whole() const noexcept { return {0, size()}; }

  [[nodiscard]] std::size_t committed_bytes() const {
    const std::lock_guard lock{reading_};
    const std::size_t last = round_down(size() - 1, chunk_size_);
    return slots_.size() * chunk_size_ - (slots_.contains(last) ? last + chunk_size_ - size() : 0);
  }

  /// The chunks in `range` that are not absent.
  [[nodiscard]] std::vector<Range> committed(Range range) const {
    std::vector<Range> ranges;
    const std::lock_guard lock{reading_};
    visit(slots_, range, [&](Range chunk, const Slot&) { append(ranges, chunk); });
    return ranges;
  }

  [[nodiscard]] bool is_committed(Range range) const {
    const std::lock_guard lock{reading_};
    for (range = widened(range); range.begin < range.end; range.begin += chunk_size_) {
      const auto slot = slots_.find(range.begin);
      if (slot == slots_.end() || slot->second.stranded) return false;
    }
    return true;
  }

  [[nodiscard]] Rights<B> rights() const {
    const std::lock_guard lock{reading_};
    return rights_;
  }

  void commit(Range range) {
    const std::lock_guard lock{changing_};
    range = widened(range);
    std::size_t missing = range.size();
    visit(slots_, range, [&](Range chunk, Slot& slot) {
      missing -= chunk.size();
      if (!slot.stranded || !slot.memory) return;
      slot.mapping.unmap(Wait::none);
      map(chunk.begin, slot);
      set_stranded(slot, false);
    });
    Charge charge = fund(device_, funding_, missing);
    Slots fresh;
    const Undo undo{*this, fresh};
    for (std::size_t offset = range.begin; offset < range.end; offset += chunk_size_) {
      if (slots_.contains(offset)) continue;
      const std::size_t bytes = chunk_at(offset).size();
      Slot& slot = fresh[offset];
      slot.page = std::make_shared<Page>(Page{Charge{funding_.committed, bytes}, {}});
      slot.memory = create(*slot.page, bytes, charge);
      map(offset, slot);
    }
    const std::lock_guard publish{reading_};
    slots_.merge(fresh);
  }

  void decommit(Range range) {
    const std::lock_guard lock{changing_};
    unmap_locked(range);
    Slots gone;  // Released once `reading_` is unlocked.
    const std::lock_guard publish{reading_};
    range = widened(range);
    for (auto it = slots_.lower_bound(range.begin); it != slots_.end() && it->first < range.end;) {
      gone.insert(slots_.extract(it++));
    }
  }

  /// The contents stay, so `restore` undoes this.
  void unmap(Range range) {
    const std::lock_guard lock{changing_};
    unmap_locked(range);
  }

  /// Gives back the memory of unmapped chunks.
  void evict(Range range) noexcept {
    const std::lock_guard lock{changing_};
    visit(slots_, range, [](Range, Slot& slot) {
      if (!slot.mapping) slot.memory.reset();
    });
  }

  /// Maps unmapped and evicted chunks again. Returns those that got new memory.
  std::vector<Range> restore(Range range) {
    const std::lock_guard lock{changing_};
    std::vector<Range> renewed;
    Slots fresh;
    const auto publish = [&](bool stranded) {
      for (auto& [offset, slot] : fresh) {
        if (!slot.mapping) continue;
        slots_.at(offset).memory = std::move(slot.memory);
        slots_.at(offset).mapping = std::move(slot.mapping);
        set_stranded(slots_.at(offset), stranded);
      }
    };
    try {
      const Undo undo{*this, fresh};
      visit(slots_, range, [&](Range chunk, Slot& old) {
        if (old.stranded) old.mapping.unmap(Wait::none);  // It may have been left with no access.
        if (old.mapping) return;
        Slot& slot = fresh[chunk.begin];
        slot.memory = old.page->memory.lock();
        if (!slot.memory) {
          append(renewed, chunk);
          Charge charge = fund(device_, funding_, chunk.size());
          slot.memory = create(*old.page, chunk.size(), charge);
        }
        map(chunk.begin, slot);
      });
      publish(false);
    } catch (...) {
      publish(true);  // What could not be undone stays in the books.
      throw;
    }
    return renewed;
  }

  /// Makes the chunks of `range` show the memory of `source`'s chunks from `source_offset` on.
  /// Those that already do cost no driver call. `before_unmap` runs first if any must be replaced.
  template <class BeforeUnmap>
  void alias(Range range, const ChunkTable& source, std::size_t source_offset,
             BeforeUnmap before_unmap) {
    Slots fresh = source.share({source_offset, source_offset + range.size()}, range.begin);
    const std::lock_guard lock{changing_};
    std::vector<Range> replaced;
    visit(slots_, range, [&](Range chunk, const Slot& old) {
      if (old.page == fresh.at(chunk.begin).page && old.mapping) {
        fresh.erase(chunk.begin);
      } else {
        replaced.push_back(chunk);
      }
    });
    if (!replaced.empty()) before_unmap();
    try {
      const Undo undo{*this, fresh};
      for (const Range chunk : replaced) unmap_locked(chunk);
      for (auto& [offset, slot] : fresh) map(offset, slot);
      const std::lock_guard publish{reading_};
      slots_.merge(fresh);
      for (auto& [offset, slot] : fresh) std::swap(slots_.at(offset), slot);
    } catch (...) {
      remap(range);
      throw;
    }
  }

  /// Applies to mapped chunks now, and to all others when they are mapped.
  void set_rights(Rights<B> rights) {
    const std::lock_guard lock{changing_};
    try {
      visit(slots_, whole(), [&](Range, Slot& slot) { rights.apply(slot.mapping, rights_); });
    } catch (...) {
      visit(slots_, whole(), [&](Range, Slot& slot) {
        device_.quietly([&] { rights_.apply(slot.mapping, rights); });
      });
      throw;
    }
    const std::lock_guard publish{reading_};
    rights_ = std::move(rights);
  }

  /// Calls `use(allocation)` for each chunk that has memory, in order.
  template <class Use>
  void for_each_allocation(Use use) const {
    const std::lock_guard lock{changing_};
    for (const auto& entry : slots_) {
      if (entry.second.memory) use(entry.second.memory->allocation);
    }
  }

  /// See `AddressRange::renew`.
  void renew_addresses() { reservation_.range_->renew(); }

 private:
  struct Memory {
    Charge charge;
    RawAllocation<B> allocation;
  };

  /// A chunk's identity, which lasts through eviction, so that aliases are restored as aliases.
  struct Page {
    Charge charge;
    std::weak_ptr<Memory> memory;
  };

  struct Slot {
    std::shared_ptr<Page> page;
    std::shared_ptr<Memory> memory;
    Mapping<B> mapping;
    bool stranded = false;  ///< A rollback could not map it again. Changed under both locks.
  };

  using Slots = std::map<std::size_t, Slot>;

  /// Unmaps whatever was not published. Nobody has seen it, so there is nothing to wait for.
  struct Undo {
    const ChunkTable& table;
    Slots& slots;
    ~Undo() {
      for (auto& entry : slots) {
        table.device_.quietly([&] { entry.second.mapping.unmap(Wait::none); });
      }
    }
  };

  [[nodiscard]] Range chunk_at(std::size_t offset) const noexcept {
    return {offset, std::min(offset + chunk_size_, size())};
  }

  [[nodiscard]] Range widened(Range range) const noexcept {
    if (range.empty()) return {};
    return {round_down(range.begin, chunk_size_),
            std::min(round_up(range.end, chunk_size_), size())};
  }

  template <class Table, class Visit>
  void visit(Table& slots, Range range, Visit function) const {
    range = widened(range);
    for (auto it = slots.lower_bound(range.begin); it != slots.end() && it->first < range.end;
         ++it) {
      function(chunk_at(it->first), it->second);
    }
  }

  [[nodiscard]] bool is_mapped_anywhere() const {
    return std::any_of(slots_.begin(), slots_.end(),
                       [](const auto& entry) { return static_cast<bool>(entry.second.mapping); });
  }

  std::shared_ptr<Memory> create(Page& page, std::size_t bytes, Charge& charge) const {
    auto memory = std::make_shared<Memory>(
        Memory{charge.split(bytes), RawAllocation<B>{device_, bytes, properties_}});
    page.memory = memory;
    return memory;
  }

  /// On failure the slot may be left mapped, for the caller to undo.
  void map(std::size_t offset, Slot& slot) {
    slot.mapping = reservation_.map(offset, slot.memory->allocation, Access::none);
    rights_.apply(slot.mapping, Rights<B>{device_, Access::none});
  }

  void unmap_locked(Range range) {
    try {
      visit(slots_, range, [](Range, Slot& slot) { slot.mapping.unmap(Wait::none); });
    } catch (...) {
      remap(range);
      throw;
    }
  }

  /// Undoes `unmap`. A chunk for which even this fails keeps its contents, and counts as not
  /// committed until `commit` or `restore` maps it.
  void remap(Range range) noexcept {
    visit(slots_, range, [&](Range chunk, Slot& slot) {
      if (slot.mapping || !slot.memory) return;
      if (!device_.quietly([&] { map(chunk.begin, slot); })) {
        device_.quietly([&] { slot.mapping.unmap(Wait::none); });
        set_stranded(slot, true);
      }
    });
  }

  void set_stranded(Slot& slot, bool stranded) noexcept {
    const std::lock_guard publish{reading_};
    slot.stranded = stranded;
  }

  /// New, unmapped slots for the memory of `range`, numbered from `offset`.
  [[nodiscard]] Slots share(Range range, std::size_t offset) const {
    const std::lock_guard lock{changing_};
    Slots shared;
    std::size_t bytes = 0;
    visit(slots_, range, [&](Range chunk, const Slot& slot) {
      if (slot.memory) bytes += chunk.size();
      shared[chunk.begin - range.begin + offset] = Slot{slot.page, slot.memory, {}};
    });
    if (bytes != range.size()) {
      fail(Cause::invalid_argument, "alias: the source is not committed throughout the range");
    }
    return shared;
  }

  const Device<B> device_;
  Reservation<B> reservation_;
  const std::size_t chunk_size_;
  const MemoryProperties properties_;
  const Funding funding_;
  mutable Mutex changing_;  // Held across driver calls.
  mutable Mutex reading_;   // Held briefly. The keys of `slots_` and `rights_` need both.
  Rights<B> rights_;
  Slots slots_;
};

}  // namespace vmm::detail
