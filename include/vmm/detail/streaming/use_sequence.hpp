#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/base/mutex.hpp"
#include "vmm/detail/streaming/side_stream.hpp"
#include "vmm/detail/streaming/slot_filler.hpp"

namespace vmm::detail {

/// What the end of a use needs to know of its beginning.
struct UseRecord {
  StreamHandle stream = nullptr;
  std::optional<std::size_t> layer;        ///< Empty for a replay, which has all the slots.
  std::optional<std::uint64_t> stream_id;  ///< Empty in a capture.
  bool is_captured = false;
  bool has_slot = false;
  bool has_prefetches = false;
  std::chrono::steady_clock::time_point began = {};  ///< If it is timed: when its slot was filled.
};

/// The time of the work on a layer, from the whole time of a use and the part of that which the
/// device took after the last launch. A device that keeps up with the launches spends most of a use
/// waiting for them. That is not work: a graph saves it, and the device can unpack meanwhile.
inline double work_seconds(double whole, double after_last_launch) noexcept {
  return std::min(whole, 4 * after_last_launch);
}

/// Says which use has which slot, and orders the uses' work across streams:
///
///     the use's stream    wait --- fill the slot --- the caller's work --- wait
///                          |   \                                      \   /
///     the side stream   ---'    `--- prefetch for later layers --------`-'
///
/// Every call needs the streamer's mutex. Those that take the lock give it up while they wait.
class UseSequence {
 public:
  UseSequence(const StreamedTag& tag, const LayerStore& store)
      : device_(tag.device()),
        has_kernels_(tag.context().has_kernels()),
        store_(store),
        eager_(device_),
        captured_(device_),
        slots_(store.slot_count()) {}

  [[nodiscard]] bool any_open() const noexcept { return open_uses_ != 0; }

  [[nodiscard]] bool has_plan() const noexcept { return filler_.has_value(); }
  void set_plan(const ModelFacts& model, const StreamingPlan& plan) {
    filler_.emplace(device_, store_, model, plan);
  }
  void drop_plan() noexcept { filler_.reset(); }

  [[nodiscard]] bool has_graphs() const noexcept { return has_graphs_; }
  void forget_graphs() noexcept { has_graphs_ = false; }

  /// Until `stop_timing`, uses prefetch nothing, and wait for their streams.
  void start_timing() {
    if (times_) fail(Cause::invalid_state, "another call is tuning the streamer");
    times_.emplace(store_.layers().size());
  }
  /// The mean of each layer's uses. Empty if no use was timed.
  [[nodiscard]] std::vector<double> stop_timing() {
    std::vector<double> seconds;
    int uses = 0;
    for (const Time time : std::exchange(times_, std::nullopt).value_or(std::vector<Time>{})) {
      seconds.push_back(time.seconds / std::max(time.uses, 1));
      uses += time.uses;
    }
    if (uses == 0) seconds.clear();
    return seconds;
  }

  [[nodiscard]] UseRecord begin(StreamHandle stream, std::optional<std::size_t> layer, Lock& lock) {
    if (!filler_) {
      fail(Cause::invalid_state, "a change of plan has failed: call set_budget again");
    }
    if (store_.is_damaged()) fail(Cause::damaged, "a packed layer was found damaged");
    UseRecord use{stream, layer, AnyBackend::identify(device_.context(), stream)};
    use.is_captured = !use.stream_id;
    use.has_slot = !layer || store_.layers()[*layer].place() != LayerPlace::resident;
    refuse_conflicts(use);
    claim(use);
    try {
      if (use.has_slot && !use.is_captured) restore_order(lock);
      if (use.has_slot) wait_for_earlier_uses(use);
      if (layer) queue_work(use, *layer, lock);
      if (is_timed(use)) {
        static_cast<void>(wait_for(stream, lock));
        use.began = std::chrono::steady_clock::now();
      }
    } catch (...) {
      device_.quietly([&] { join(use); });
      release(use);
      throw;
    }
    return use;
  }

  /// The use has ended even if this throws.
  void end(const UseRecord& use, Lock& lock) {
    release(use);
    join(use);
    if (!is_timed(use)) return;
    const double after_last_launch = wait_for(use.stream, lock);
    const std::chrono::duration<double> whole = std::chrono::steady_clock::now() - use.began;
    if (!times_ || !use.layer) return;
    (*times_)[*use.layer].seconds += work_seconds(whole.count(), after_last_launch);
    ++(*times_)[*use.layer].uses;
  }

 private:
  struct Slot {
    std::size_t layer = 0;
    std::size_t uses = 0;
    bool is_being_read = false;  ///< From a file, by a thread that has unlocked the mutex.
    bool is_filled = false;      ///< By one of the open uses, and not in a capture.
  };

  struct Time {
    double seconds = 0;
    int uses = 0;
  };

  [[nodiscard]] bool is_timed(const UseRecord& use) const noexcept {
    return times_ && use.layer && !use.is_captured;
  }

  /// A stream that has joined a capture stays in it to the end, so captures have their own.
  [[nodiscard]] SideStream& side_of(const UseRecord& use) noexcept {
    return use.is_captured ? captured_ : eager_;
  }

  void refuse_conflicts(const UseRecord& use) const {
    if (is_replaying_) fail(Cause::invalid_state, "a replay has the slots");
    if (!use.has_slot) return;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      if (slot.uses == 0 || (use.layer && store_.slot_of(*use.layer) != i)) continue;
      if (slot.layer == use.layer && !slot.is_being_read) continue;
      fail(Cause::invalid_state, layer_name(slot.layer) + " is still in use, in a slot that this " +
                                     (use.layer ? "layer shares" : "replay needs"));
    }
    if (use.is_captured && use.layer && store_.layers()[*use.layer].place() == LayerPlace::file) {
      fail(Cause::invalid_state,
           "a layer that comes from its file cannot be captured: allow more host memory");
    }
  }

  void claim(const UseRecord& use) noexcept {
    ++open_uses_;
    has_graphs_ = has_graphs_ || use.is_captured;
    if (!use.layer) {
      is_replaying_ = true;
    } else if (use.has_slot) {
      Slot& slot = slots_[store_.slot_of(*use.layer)];
      if (slot.uses == 0) slot = {*use.layer};
      ++slot.uses;
    }
  }

  void release(const UseRecord& use) noexcept {
    --open_uses_;
    if (!use.layer) {
      is_replaying_ = false;
    } else if (use.has_slot) {
      --slots_[store_.slot_of(*use.layer)].uses;
    }
  }

  /// The first use in a capture has none: the graph comes after whatever it is launched after.
  void wait_for_earlier_uses(const UseRecord& use) {
    SideStream& side = side_of(use);
    if (!use.is_captured || side.is_capturing()) side.block(use.stream);
  }

  void queue_work(UseRecord& use, std::size_t layer, Lock& lock) {
    std::span<const Prefetch> copies = filler_->prefetches_of_next_use(layer);
    if (times_ || (use.is_captured && !has_kernels_)) copies = {};
    use.has_prefetches = !copies.empty();
    if (use.has_prefetches && !use.is_captured) restore_order(lock);

    SideStream& side = side_of(use);
    const bool fills_first = filler_->must_fill_first(layer, copies);
    if (use.has_prefetches && !fills_first) {
      side.wait_for(use.stream);
      filler_->prefetch(copies, side.stream());
    }
    if (!use.has_slot) return;
    fill(use, layer, lock);
    side.wait_for(use.stream);
    if (fills_first) filler_->prefetch(copies, side.stream());
  }

  void fill(const UseRecord& use, std::size_t layer, Lock& lock) {
    Slot& slot = slots_[store_.slot_of(layer)];
    if (slot.is_filled && !use.is_captured) return;
    const StoredLayer& stored = store_.layers()[layer];
    if (stored.place() != LayerPlace::file) {
      filler_->fill(layer, use.stream, use.is_captured);
    } else {
      slot.is_being_read = true;  // A failure ends the only use, and the next one resets this.
      static_cast<void>(wait_for(use.stream, lock));
      {
        const Unlocked unlocked{lock};
        stored.source().load(stored.slot());
      }
      slot.is_being_read = false;
    }
    slot.is_filled = slot.is_filled || !use.is_captured;
  }

  /// Throws unless the use's handle still leads to the work that was queued during it.
  void check_same_stream(const UseRecord& use) const {
    const std::optional<std::uint64_t> id = AnyBackend::identify(device_.context(), use.stream);
    if (id == use.stream_id) return;
    fail(Cause::invalid_state,
         id && use.stream_id ? "a use of a per-thread stream must end on the thread that began it"
                             : "a graph capture has begun or ended in the middle of the use");
  }

  /// Makes the use's stream and the side stream wait for each other.
  void join(const UseRecord& use) {
    if (!use.has_slot && !use.has_prefetches) return;
    try {
      check_same_stream(use);
      side_of(use).wait_for(use.stream);
      side_of(use).block(use.stream);
    } catch (...) {
      ++failed_joins_;
      throw;
    }
  }

  /// After a join has failed, nothing but a wait for the device orders the next use.
  void restore_order(Lock& lock) {
    while (failed_joins_ != failed_joins_waited_for_) {
      const std::size_t failed = failed_joins_;
      {
        const Unlocked unlocked{lock};
        device_.synchronize();
      }
      failed_joins_waited_for_ = failed;
    }
  }

  /// Returns how long it took.
  double wait_for(StreamHandle stream, Lock& lock) const {
    const Unlocked unlocked{lock};
    return seconds_of([&] { AnyBackend::synchronize_stream(device_.context(), stream); });
  }

  const AnyDevice& device_;
  const bool has_kernels_;
  const LayerStore& store_;
  SideStream eager_;
  SideStream captured_;
  std::optional<SlotFiller> filler_;  // Empty while the store does not match a plan.
  std::vector<Slot> slots_;
  std::optional<std::vector<Time>> times_;
  std::size_t open_uses_ = 0;
  std::size_t failed_joins_ = 0;
  std::size_t failed_joins_waited_for_ = 0;
  bool is_replaying_ = false;
  bool has_graphs_ = false;
};

}  // namespace vmm::detail
