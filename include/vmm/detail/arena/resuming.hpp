#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "vmm/backup/loader.hpp"
#include "vmm/detail/arena/arena.hpp"

namespace vmm::detail {

/// The steps that wake some sealed, paused tags, and the way back from each.
template <Backend B>
class Resuming {
 public:
  Resuming(Arena<B>& arena, Meter& meter, Arrivals<B>& arrivals, std::vector<Member<B>> members)
      : arena_(arena), meter_(meter), arrivals_(arrivals), members_(std::move(members)) {}

  /// The addresses in `first` are loaded before the rest.
  void plan(const std::vector<Range>& first) {
    const auto watch = meter_.scanning();
    loader_.emplace(*arena_.core(), arena_.store(), meter_, arrivals_);
    for (const Member<B>& member : members_) {
      if (member.tag->resident_bytes() != 0) {  // Left by a call that failed.
        member.tag->rights.settle();
        member.for_each_backup(
            [](Span<B>& span, Backup<B>& backup) { release(span, backup.released()); });
      }
      wanted_ += member.tag->evicted_bytes();
      for (Span<B>* span : member.spans()) {
        // A `freeze` that could neither finish nor go back would leave it unfit to be loaded.
        span->chunks.set_rights(member.tag->rights);
        loader_->add(*span, *member.options);
      }
    }
    loader_->plan(first);
    planned_ = true;
  }

  /// Maps everything, and only then loads. What cannot fit is refused before any memory is taken.
  void load() {
    check_room();
    meter_.report().restored_bytes = wanted_;
    loader_->run();
  }

  /// Maps and starts loading a window at a time. Where one does not fit it calls `make_room`, until
  /// that returns false.
  template <class MakeRoom>
  void start_loading(MakeRoom make_room) {
    for (std::size_t window = 0; window < loader_->windows();) {
      try {
        loader_->map(window);
      } catch (const OutOfMemory& error) {
        if (error.resource() != Resource::device && error.resource() != Resource::quota) throw;
        count_restored();
        if (!make_room()) throw;
        continue;
      }
      loader_->start(window++);
    }
    count_restored();
  }
  void finish_loading() { loader_->finish(); }

  /// Only now, with the contents on the device, are backups dropped.
  void finish() noexcept {
    arrivals_.close(nullptr);
    {
      const auto watch = meter_.mapping();
      loader_.reset();
    }
    for (const Member<B>& member : members_) {
      arena_.mark_resident(member);
      if (member.retains()) continue;
      member.for_each_backup([](Span<B>&, Backup<B>& backup) { backup.discard(); });
    }
  }

  /// Leaves the tags paused. If a user's work may be running on their memory, they keep it.
  void undo(std::exception_ptr failure) noexcept {
    arrivals_.close(std::move(failure));
    loader_.reset();
    if (!planned_ || arrivals_.were_awaited()) return;
    for (const Member<B>& member : members_) {
      member.for_each_backup([&](Span<B>& span, Backup<B>& backup) {
        arena_.device().quietly([&] { release(span, backup.released()); });
      });
    }
  }

 private:
  void count_restored() {
    std::size_t left = 0;
    for (const Member<B>& member : members_) left += member.tag->evicted_bytes();
    meter_.report().restored_bytes = wanted_ - left;
  }

  void check_room() {
    if (wanted_ == 0) return;
    const auto watch = meter_.mapping();
    Core<B>& core = *arena_.core();
    Lock lock = core.books().lock();
    core.cache().under_pressure(nullptr, lock, [&] {
      const Unlocked unlocked{lock};
      std::vector<Charge> trial;
      trial.reserve(members_.size());
      for (const Member<B>& member : members_) {
        trial.emplace_back(member.tag->funding.resident, member.tag->evicted_bytes());
      }
      const std::size_t room = excess(core.device().memory_info().free, core.margin());
      if (wanted_ > room) throw OutOfMemory(Resource::device, "map", wanted_, room);
    });
  }

  Arena<B>& arena_;
  Meter& meter_;
  Arrivals<B>& arrivals_;
  const std::vector<Member<B>> members_;
  std::optional<Loader<B>> loader_;
  std::size_t wanted_ = 0;
  bool planned_ = false;
};

}  // namespace vmm::detail
