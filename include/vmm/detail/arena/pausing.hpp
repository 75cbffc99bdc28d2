#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "vmm/backup/loader.hpp"
#include "vmm/backup/plan.hpp"
#include "vmm/backup/saver.hpp"
#include "vmm/detail/arena/arena.hpp"
#include "vmm/detail/arena/freezing.hpp"
#include "vmm/pause_options.hpp"

namespace vmm::detail {

/// The steps that put some claimed tags to sleep, and the way back from each.
template <Backend B>
class Pausing {
 public:
  Pausing(Arena<B>& arena, Claim<B>& claim, Meter& meter, std::vector<Member<B>> members,
          const PauseOptions& options)
      : arena_(arena),
        claim_(claim),
        meter_(meter),
        members_(std::move(members)),
        options_(options) {}

  /// Tells the tags' users, stops the tags from changing, and waits until no work uses them.
  void halt() {
    const auto watch = meter_.waiting();
    for (const Member<B>& member : members_) {
      if (!member.tag->paused && member.options->before_unmap) member.options->before_unmap();
      ++told_;
    }
    seal(claim_, members_);
    sealed_ = true;
    for (const Member<B>& member : members_) refuse_if_exported(*member.tag);
    for (const Member<B>& member : members_) {
      meter_.report().released_bytes += member.tag->resident_bytes();
      member.tag->rights.settle();
    }
  }

  /// Finds what has to be copied, and takes the storage for it.
  void scan() {
    if (B::may_hoard_reserved) free_before_ = arena_.device().memory_info().free;
    for (const Member<B>& member : members_) {
      const auto watch = meter_.mapping();
      Lock lock = arena_.books().lock();
      arena_.core()->cache().drain(*member.tag, lock);
    }
    plan();
    saver_->scan();
  }

  /// Instead of all the other steps: only gets the storage.
  void prepare() {
    seal(claim_, members_);
    sealed_ = true;
    plan();
    saver_->prepare();
    for (const Member<B>& member : members_) end_trial(member);
  }

  void start_saving() { saver_->start(); }

  /// Gives back some memory as soon as it is saved. Returns false once all has been.
  bool make_room() {
    if (finished_) return false;
    for (; next_ < spans_.size(); ++next_) {
      Span<B>& span = *spans_[next_];
      Backup<B>& backup = *Backup<B>::of(span);
      const auto left = span.chunks.committed({backup.released(), span.chunks.size()});
      if (left.empty()) continue;
      const std::size_t end =
          std::min(round_up(left.front().begin + arena_.store().window_size(), span.page),
                   span.chunks.size());
      saver_->finish(backup, end);
      const auto watch = meter_.mapping();
      disturbed_ = true;
      release(span, end);
      return true;
    }
    finish();
    return true;
  }

  /// Saves the rest, and then gives back all memory.
  void finish() {
    if (finished_) return;
    saver_->finish();
    const auto watch = meter_.mapping();
    disturbed_ = true;
    // Unmapping can fail and can be undone. Evicting can do neither.
    for (Span<B>* span : spans_) span->chunks.unmap(span->chunks.whole());
    for (const Member<B>& member : members_) put_to_sleep(member);
    finished_ = true;
    if constexpr (B::may_hoard_reserved) look_for_hoarding();
  }

  /// Leaves each tag resident, or paused if it has lost memory and is wholly saved.
  void undo() noexcept {
    if (finished_ || !sealed_) return;
    meter_.mute();
    if (disturbed_) arena_.device().quietly([&] { saver_->finish(); });
    saver_.reset();
    for (const Member<B>& member : members_) {
      if (can_stay(member)) {
        arena_.mark_resident(member);
        member.for_each_backup([](Span<B>&, Backup<B>& backup) {
          backup.drop_if([](std::size_t, const Piece<B>& piece) { return piece.on_trial; });
          backup.recount();
        });
      } else if (disturbed_ && is_saved(member)) {
        put_to_sleep(member);
      } else {
        // What is not saved is still on the device. Another pause or a resume goes on from here.
        end_trial(member);
        arena_.mark_paused(member);
      }
    }
  }

  /// The tags whose users were told of the pause.
  [[nodiscard]] std::span<const Member<B>> told() const noexcept {
    return {members_.data(), told_};
  }

 private:
  void refuse_if_exported(Tag<B>& tag) const {
    const Lock lock = arena_.books().lock();
    for (const auto& [address, span] : tag.spans) {
      if (!span->is_exported()) continue;
      fail(Cause::invalid_state, "the buffer at " + format_address(span->data) + " in " +
                                     quoted_tag(tag.name) +
                                     " is exported, so pausing it would free nothing");
    }
  }

  /// By address.
  [[nodiscard]] RangeMap<bool> find_unused() const {
    RangeMap<bool> unused;
    if (!options_.find_unused || members_.empty()) return unused;
    for (const ByteRange& range : options_.find_unused()) {
      const std::size_t begin = address_of(range.data);
      check_within(begin, range.size, unlimited, "find_unused");
      unused.assign({begin, begin + range.size}, true);
    }
    return unused;
  }

  void plan() {
    const auto watch = meter_.scanning();
    const RangeMap<bool> unused = find_unused();
    saver_.emplace(arena_.store(), meter_);
    for (const Member<B>& member : members_) {
      for (Span<B>* span : member.spans()) {
        Backup<B>& backup = arena_.backup_of(*span);
        // A rollback that failed can have left chunks unmapped, and reading those would fault.
        span->chunks.restore({backup.released(), span->chunks.size()});
        if (!member.tag->paused) backup.set_contents(member.options->contents);
        Lock lock = arena_.books().lock();
        const std::vector<Range> kept = kept_ranges(*span, backup.contents(), unused);
        lock.unlock();
        for (const Range range : kept) meter_.report().kept_bytes += range.size();
        backup.reprieve();
        plan_pieces(arena_.store(), backup, kept);
        saver_->add(*span, *member.options);
        spans_.push_back(span);
      }
    }
  }

  static bool is_saved(const Member<B>& member) noexcept {
    bool saved = true;
    member.for_each_backup([&](Span<B>&, Backup<B>& backup) {
      for (const auto& entry : backup.pieces()) saved = saved && entry.second.current;
    });
    return saved;
  }

  static bool has_lost_memory(const Member<B>& member) noexcept {
    bool lost = false;
    member.for_each_backup([&](Span<B>&, Backup<B>& backup) { lost |= backup.released() != 0; });
    return lost;
  }

  static void end_trial(const Member<B>& member) noexcept {
    member.for_each_backup([](Span<B>&, Backup<B>& backup) {
      for (auto& entry : backup.pieces()) entry.second.on_trial = false;
      backup.recount();
    });
  }

  /// For a tag that is wholly saved. Memory that cannot be unmapped now goes with the next call.
  void put_to_sleep(const Member<B>& member) noexcept {
    member.for_each_backup([&](Span<B>& span, Backup<B>& backup) {
      backup.set_released(span.chunks.size());
      arena_.device().quietly([&] { release(span, span.chunks.size()); });
    });
    end_trial(member);
    arena_.mark_paused(member);
    if (member.options->contents != Contents::frozen) return;
    // If this fails the tag stays writable, and is saved again by the next pause.
    arena_.device().quietly([&] { set_access_limit(arena_.books(), member, Access::read); });
  }

  /// Tries to make a tag whole on the device again, unless it is better off asleep.
  bool can_stay(const Member<B>& member) noexcept {
    if (member.tag->paused) return false;
    if (!disturbed_) return true;
    if (is_saved(member) && has_lost_memory(member)) return false;
    return arena_.device().quietly([&] { bring_back(member); });
  }

  void bring_back(const Member<B>& member) {
    Arrivals<B> unheard;
    Loader<B> loader{*arena_.core(), arena_.store(), meter_, unheard};
    for (Span<B>* span : member.spans()) loader.add(*span, *member.options);
    loader.plan({});
    loader.run();
  }

  /// Others allocate too, so only a shortfall of more than half is laid at the driver's door.
  void look_for_hoarding() {
    Report& report = meter_.report();
    const auto measure = [&] {
      std::size_t free = unlimited;  // The pause is done, so a query that fails must not fail it.
      arena_.device().quietly([&] { free = arena_.device().memory_info().free; });
      const std::size_t lacking =
          excess(excess(free_before_ + report.released_bytes, report.restored_bytes), free);
      report.hoarded_bytes =
          lacking > report.released_bytes / 2 ? std::min(lacking, report.released_bytes) : 0;
    };
    measure();
    if (report.hoarded_bytes == 0 || !arena_.options().renew_addresses) return;
    // A lost address does not undo the pause either. It fails a resume, if it is still taken then.
    for (Span<B>* span : spans_) arena_.device().quietly([&] { span->chunks.renew_addresses(); });
    measure();
  }

  Arena<B>& arena_;
  Claim<B>& claim_;
  Meter& meter_;
  const std::vector<Member<B>> members_;
  const PauseOptions& options_;
  std::vector<Span<B>*> spans_;
  std::optional<Saver<B>> saver_;
  std::size_t told_ = 0;
  std::size_t next_ = 0;  // The span that `make_room` has got to.
  std::size_t free_before_ = 0;
  bool sealed_ = false;
  bool disturbed_ = false;  // Something may have been unmapped.
  bool finished_ = false;
};

}  // namespace vmm::detail
