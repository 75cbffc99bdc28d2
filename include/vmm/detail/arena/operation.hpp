#pragma once

#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/arena/operation_observer.hpp"
#include "vmm/detail/arena/pause_steps.hpp"
#include "vmm/detail/arena/relocation_steps.hpp"
#include "vmm/detail/arena/resume_steps.hpp"
#include "vmm/detail/arena/tag_selection.hpp"
#include "vmm/detail/arena/transfer_impl.hpp"

namespace vmm::detail {

/// One pause, release, resume, swap or offload. Making it locks the tags. One that will wait for
/// the device first waits for announced captures.
class Operation {
 public:
  /// The bytes in `first` are loaded before the rest. A `confirm` in the options of `run` replaces
  /// this one.
  Operation(std::shared_ptr<ArenaState> arena, const TagSelection& selection,
            std::span<const ByteRange> first = {}, std::function<void()> confirm = {})
      : arena_(std::move(arena)),
        title_(selection.title()),
        no_captures_(exclude_captures(selection)),
        lock_(std::in_place, arena_->allocator(), selection.tags()),
        relocation_(selection.relocation().value_or(RelocationRequest{})),
        confirm_(std::move(confirm)),
        reporter_(arena_->options()) {
    for (const LockedTag& tag : lock_->tags()) {
      const bool paused = arena_->is_paused(tag.name());
      if (selection.relocation()) add_if_it_moves(tag, selection);
      if (selection.only_relocates()) continue;
      if (!selection.is_out(tag.name())) {
        if (paused) in_.push_back(arena_->tag(tag));
      } else if (paused ? tag.resident_bytes() != 0 : tag.has_had_buffer()) {
        // A paused tag has memory after a release, or if an earlier call failed.
        out_.push_back(arena_->tag(tag));
        no_leases_.push_back(out_.back().block_leases(title_));
        sides_[tag.name()].is_out = true;
      }
    }
    lock_->mark_as_operation();
    lock_->quiesce(memory_of(in_));
    for (const ArenaTag& tag : in_) sides_[tag.memory.name()].aliased = aliased_addresses(tag);
    for (const ByteRange bytes : first) {
      if (bytes.data == nullptr || bytes.size == 0) continue;
      for (const Range range : addresses_to_wait_for(locate(bytes))) first_.push_back(range);
    }
  }

  [[nodiscard]] const AnyDevice& device() const noexcept { return arena_->device(); }

  /// The tags that are to be paused or moved, and are resident now. Call this and the next before
  /// `run`.
  [[nodiscard]] std::vector<std::string> resident_tags() const {
    std::vector<std::string> names;
    for (const std::vector<ArenaTag>* tags : {&out_, &moving_}) {
      for (const ArenaTag& tag : *tags) {
        if (!tag.state->is_paused()) names.push_back(tag.memory.name());
      }
    }
    return names;
  }

  /// Treats `Storage::host` as `Storage::spill` in the tags that are to be paused.
  void spill_to_disk() {
    for (ArenaTag& tag : out_) {
      if (tag.options->storage != Storage::host) continue;
      auto options = std::make_shared<TagOptions>(*tag.options);
      options->storage = Storage::spill;
      tag.options = std::move(options);
    }
  }

  /// See `ResumeOptions::wait_for_room`.
  void wait_for_room_with(std::function<bool()> wait) { wait_for_room_ = std::move(wait); }

  /// Call this before another thread calls `run`.
  void detach() {
    lock_->detach();
    for (CaptureQueue::Place& place : no_captures_) place.pass_to({});
    is_detached_ = true;
  }

  /// Runs once, and unlocks the tags.
  Report run(const PauseOptions& options = {}, const ReleaseLimit& limit = {},
             OperationObserver* observer = nullptr) {
    observer_ = observer;
    try {
      lock_->attach();
      for (CaptureQueue::Place& place : no_captures_) place.pass_to(std::this_thread::get_id());
      if (options.confirm) confirm_ = options.confirm;
      const auto timer = reporter_.all(title_.c_str());
      hooks_ = arena_->hooks();
      run_or_roll_back(with_defaults(options, *hooks_), limit);
    } catch (...) {
      end(std::current_exception());
      throw;
    }
    end(nullptr);
    return reporter_.report();
  }

  /// While this is true the tags are still locked. Any thread may call it.
  [[nodiscard]] bool is_loading() const noexcept { return !arrivals_.is_closed(); }

  /// See `Transfer::block`. Any thread may call it, also after `run`.
  void block(StreamHandle stream, ByteRange bytes) {
    const BufferLocation buffer = locate(bytes);
    const auto side = sides_.find(buffer.tag);
    if (side != sides_.end() && !side->second.is_out) {
      arrivals_.block(stream, addresses_to_wait_for(buffer));
    } else if (side != sides_.end() || arena_->is_paused(buffer.tag)) {
      fail(Cause::invalid_state, "block: this transfer does not resume " + quoted_tag(buffer.tag));
    }
  }

 private:
  /// What `block` needs to know of a tag, also once the tag is unlocked.
  struct Side {
    bool is_out = false;
    std::vector<Range> aliased;  ///< Its `aliased_addresses`, if it is resumed.
  };

  /// Before the tags are locked, since a capturing thread may need them until it ends.
  [[nodiscard]] CaptureExclusions exclude_captures(const TagSelection& selection) const try {
    if (!selection.waits_for_device(*arena_->allocator())) return {};
    return arena_->allocator()->exclude_captures(selection.tags());
  } catch (Error& error) {
    add_context(error, title_);
    throw;
  }

  void add_if_it_moves(const LockedTag& locked, const TagSelection& selection) {
    const bool is_paused = arena_->is_paused(locked.name());
    if (is_paused && !relocation_.ranges.empty()) {
      fail(Cause::invalid_state, title_ + ": " + quoted_tag(locked.name()) + " is paused");
    }
    const bool to_host = relocation_.to == Location::host;
    if ((to_host ? locked.resident_bytes() : locked.offloaded_bytes()) == 0) return;
    if (is_paused && selection.only_relocates()) return;
    const ArenaTag tag = arena_->tag(locked);
    if (!is_paused) {
      try {
        no_leases_.push_back(tag.block_leases(title_));
      } catch (const Error&) {
        if (relocation_.is_optional_for(*tag.options)) return;
        throw;
      }
    }
    moving_.push_back(tag);
  }

  void announce(Stage stage) const {
    if (stage == Stage::copied && confirm_) confirm_();
    if (observer_ != nullptr) observer_->on_stage(stage);
  }

  /// Saves everything before it releases anything.
  void pause(PauseSteps& out) const {
    out.quiesce(*hooks_);
    out.scan(Saver::Order::pinned_first);
    out.start_saving();
    out.unmap();
    announce(Stage::copied);
    out.finish();
    out.check_that_memory_is_free();
  }

  /// Drops backups last. If others may use windows as they arrive, it maps all before it loads.
  void resume(ResumeSteps& in, RelocationSteps& back) const {
    back.quiesce(*hooks_);
    in.plan(first_);
    back.take_required_memory(wait_for_room_);
    const bool may_be_streamed = is_detached_ || observer_ != nullptr;
    if (wait_for_room_) {
      in.start_loading_in_turn(std::cref(wait_for_room_));
    } else {
      in.start_loading(may_be_streamed ? Restorer::MapWhen::first
                                       : Restorer::MapWhen::beside_loads);
    }
    announce(Stage::mapped);
    in.finish_loading();
    back.take_optional_memory();
    back.copy_and_remap();
    announce(Stage::copied);
    in.finish();
    back.finish();
  }

  /// Keeps the old memory until all of the new is mapped.
  void relocate(RelocationSteps& move) const {
    move.quiesce(*hooks_);
    move.take_required_memory(wait_for_room_);
    move.take_optional_memory();
    move.copy_and_remap();
    announce(Stage::copied);
    move.finish();
  }

  /// Loads while it saves. Until all is saved, memory goes only if the other side needs room.
  void swap(PauseSteps& out, ResumeSteps& in) const {
    out.quiesce(*hooks_);
    const bool is_planned = in.try_to_plan(first_);
    if (is_planned) out.offer_memory_to(in.start_reusing_memory());
    out.scan(Saver::Order::as_added);
    announce(Stage::planned);
    out.start_saving();
    const bool is_device_full = !is_planned || in.exceeds_free_memory();
    if (!is_planned || out.is_saved()) {
      // Planning needs the room. Or there is nothing to save, and releasing later would make the
      // queued loads wait while the driver clears the memory.
      out.unmap();
      out.finish();
    }
    if (!is_planned) in.plan(first_);
    in.start_loading_in_turn([&] { return out.release_more(is_device_full); });
    announce(Stage::mapped);
    out.unmap();
    out.finish();
    in.finish_loading();
    announce(Stage::copied);
    in.finish();
  }

  void run_steps(PauseSteps& out, ResumeSteps& in, RelocationSteps& move) const try {
    if (!out_.empty() && !in_.empty()) {
      swap(out, in);
    } else if (!out_.empty()) {
      pause(out);
    } else if (!in_.empty()) {
      resume(in, move);
    } else if (!moving_.empty()) {
      relocate(move);
    } else {
      announce(Stage::copied);
    }
  } catch (Error& error) {
    add_context(error, title_);
    throw;
  }

  void run_or_roll_back(const PauseOptions& options, const ReleaseLimit& limit) {
    PauseSteps out{*arena_, *lock_, reporter_, out_, options, limit};
    ResumeSteps in{*arena_, *lock_, reporter_, arrivals_, in_};
    RelocationSteps move{*arena_, *lock_, reporter_, moving_, relocation_};
    const std::vector<std::string> changed = changed_tags();
    try {
      if (hooks_->after_change) {
        for (const ArenaTag& tag : in_) tag.state->begin_awaiting_hook();
      }
      run_steps(out, in, move);
    } catch (...) {
      if (observer_ != nullptr) observer_->on_failure();
      move.roll_back();
      in.roll_back(std::current_exception());
      out.roll_back();
      device().quietly(
          [&] { run_final_hooks(changed, out.notified_tags(), move.notified_tags()); });
      throw;
    }
    run_final_hooks(changed, in_, move.notified_tags());
  }

  /// Before any step. A paused tag that moves is among those that are resumed.
  [[nodiscard]] std::vector<std::string> changed_tags() const {
    std::vector<std::string> names = names_of(out_);
    for (const ArenaTag& tag : in_) names.push_back(tag.memory.name());
    for (const ArenaTag& tag : moving_) {
      if (!tag.state->is_paused()) names.push_back(tag.memory.name());
    }
    return names;
  }

  /// Runs the arena's `after_change`, and then the `after_remap` of each of `tags` and `moved` that
  /// is resident, even if an earlier hook throws.
  void run_final_hooks(const std::vector<std::string>& changed, std::span<const ArenaTag> tags,
                       std::span<const ArenaTag> moved) {
    const auto timer = reporter_.waiting();
    lock_->reopen();
    std::exception_ptr failure;
    const auto keeping_failure = [&](auto hook) {
      try {
        hook();
      } catch (...) {
        if (!failure) failure = std::current_exception();
      }
    };
    if (hooks_->after_change && !changed.empty()) {
      keeping_failure([&] { hooks_->after_change(changed); });
      for (const ArenaTag& tag : in_) tag.state->end_awaiting_hook();
    }
    for (const std::span<const ArenaTag> some : {tags, moved}) {
      for (const ArenaTag& tag : some) {
        if (tag.state->is_paused() || !tag.options->after_remap) continue;
        keeping_failure([&] { tag.options->after_remap(); });
      }
    }
    if (failure) std::rethrow_exception(failure);
  }

  void end(std::exception_ptr failure) noexcept {
    arrivals_.close(std::move(failure));
    no_leases_.clear();
    lock_.reset();
    no_captures_.clear();
    out_.clear();  // With their options, and so their hooks.
    in_.clear();
    moving_.clear();
    confirm_ = nullptr;
    hooks_ = nullptr;
  }

  /// Its `addresses` are those of `bytes`.
  [[nodiscard]] BufferLocation locate(ByteRange bytes) const {
    return locate_bytes(*arena_->allocator(), bytes, title_.c_str());
  }

  /// All growable buffers of a tag that has shared chunks, since those arrive through any alias,
  /// and in the window where they start.
  static std::vector<Range> aliased_addresses(const ArenaTag& tag) {
    std::vector<Range> addresses;
    if (!tag.memory.has_aliases() && !tag.backups().has_shared_chunks()) return addresses;
    for (const LockedTag::SegmentView& segment : tag.memory.segments()) {
      const std::size_t begin = address_of(segment.region->data());
      if (segment.is_growable) addresses.push_back({begin, begin + segment.region->size()});
    }
    return addresses;
  }

  /// The addresses that must have been loaded before those of `buffer` can be used.
  [[nodiscard]] std::vector<Range> addresses_to_wait_for(const BufferLocation& buffer) const {
    const auto side = sides_.find(buffer.tag);
    if (buffer.is_growable && side != sides_.end() && !side->second.aliased.empty()) {
      return side->second.aliased;
    }
    return {buffer.addresses};
  }

  const std::shared_ptr<ArenaState> arena_;
  const std::string title_;
  CaptureExclusions no_captures_;
  std::optional<TagLock> lock_;
  std::vector<LeaseBlock> no_leases_;  // After the lock, so that they end before it.
  const RelocationRequest relocation_;
  OperationObserver* observer_ = nullptr;
  bool is_detached_ = false;
  std::function<void()> confirm_;
  std::function<bool()> wait_for_room_;
  std::shared_ptr<const ArenaHooks> hooks_;  // Those from when it began to run.
  Reporter reporter_;
  Arrivals arrivals_;
  std::vector<ArenaTag> out_;
  std::vector<ArenaTag> in_;
  std::vector<ArenaTag> moving_;       // Those that `relocation_` applies to.
  std::map<std::string, Side> sides_;  // By tag.
  std::vector<Range> first_;
};

}  // namespace vmm::detail
