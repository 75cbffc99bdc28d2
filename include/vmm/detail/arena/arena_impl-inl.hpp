#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/allocator_impl-inl.hpp"
#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/operation.hpp"
#include "vmm/detail/arena/transfer_impl-inl.hpp"
#include "vmm/detail/backup/backup_reader.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/codec/cpu_kernels-inl.hpp"

namespace vmm::detail {

/// Calls `change(tag)` with the tag locked and quiesced, unless the name is unknown.
template <class Change>
void change_tag(ArenaState& arena, std::string_view name, Change change) {
  TagLock lock{arena.allocator(), name};
  lock.quiesce();
  if (!lock.tags().empty()) change(arena.tag(lock.tags().front()));
}

/// Calls `visit(tag, block, range in it, offset from data)` for the parts of some bytes of a
/// buffer, with its tag quiesced. The block is null unless it has the whole part, saved as `saved`
/// asks.
template <class Visit>
void for_each_saved_part(ArenaState& arena, const void* data, std::size_t size,
                         ArenaImpl::Saved saved, const char* operation, Visit visit) {
  const std::string name = arena.allocator()->locate(data, size, operation).tag;
  change_tag(arena, name, [&](const ArenaTag& tag) {
    const BufferLocation buffer = arena.allocator()->locate(data, size, operation);
    if (buffer.tag != name) {
      fail(Cause::invalid_argument, operation + std::string(": the buffer was freed"));
    }
    const std::size_t begin = address_of(data) - address_of(buffer.segment->data());
    const auto visit_part = [&](BackupBlock* block, Range range, std::size_t offset) {
      const bool usable =
          block != nullptr && holds_all(*block, range) &&
          (saved == ArenaImpl::Saved::current ? block->is_current() : block->is_saved());
      visit(tag, usable ? block : nullptr, range, offset - begin);
    };
    tag.backups().for_each_block(*buffer.segment, {begin, begin + size}, visit_part);
  });
}

VMM_INLINE ArenaImpl::ArenaImpl(const std::shared_ptr<AllocatorImpl>& allocator,
                                const ArenaOptions& options, const Kernels& built_in)
    : state_(make_process_local<ArenaState>(
          allocator, options, options.kernels.load != nullptr ? options.kernels : built_in)) {}

VMM_INLINE void ArenaImpl::check_usable_with(const AllocatorImpl& allocator) const {
  if (!state_ || state_->allocator().get() != &allocator) {
    fail(Cause::invalid_state,
         "this arena's allocator was replaced through a reference to its base class, VmmAllocator");
  }
  check_usable(allocator.device());
}

VMM_INLINE Report ArenaImpl::run(const Tags* out, const Tags* in,
                                 const PauseOptions& options) const {
  return Operation{state_, TagSelection{out, in}}.run(options);
}

VMM_INLINE TransferImpl ArenaImpl::start(const Tags* out, const Tags* in,
                                         std::span<const void* const> order) const {
  return TransferImpl{std::make_unique<Operation>(state_, TagSelection{out, in}, order)};
}

VMM_INLINE Report ArenaImpl::prepare(const Tags& tags, const PauseOptions& options) const {
  TagLock lock{state_->allocator(), tags};
  std::vector<ArenaTag> resident;
  for (const LockedTag& tag : lock.tags()) {
    if (tag.has_had_buffer() && !state_->is_paused(tag.name()))
      resident.push_back(state_->tag(tag));
  }
  Reporter reporter{state_->options()};
  PauseSteps steps{*state_, lock, reporter, resident, options};
  try {
    const auto timer = reporter.all("prepare");
    steps.prepare();
  } catch (...) {
    steps.roll_back();
    throw;
  }
  return reporter.report();
}

VMM_INLINE void ArenaImpl::configure(std::string_view tag, TagOptions options) const {
  try {
    const bool needs_kernels =
        options.detect_changes || options.verify || select_codec(options) != CodecId::plain;
    if (needs_kernels && !state_->backup_context().has_kernels()) {
      fail(Cause::unavailable,
           "detect_changes, pack and verify need the arena to be made with "
           "{.kernels = vmm::gpu_kernels()}");
    }
    check_storage(state_->backup_context(), options);
  } catch (Error& error) {
    add_context(error, "configure " + quoted_tag(tag));
    throw;
  }
  const auto shared = std::make_shared<const TagOptions>(std::move(options));
  state_->allocator()->add_tag(tag);
  change_tag(*state_, tag, [&](const ArenaTag& locked) {
    if (shared->contents != Contents::frozen) locked.unfreeze();
    state_->set_options(locked, shared);
  });
}

VMM_INLINE void ArenaImpl::remove_tag(std::string_view tag) const {
  TagLock lock{state_->allocator(), tag};
  lock.quiesce();
  for (const LockedTag& locked : lock.tags()) {
    locked.release_everything();
    state_->remove(locked);
  }
}

VMM_INLINE void ArenaImpl::freeze(std::string_view tag) const {
  change_tag(*state_, tag, [&](const ArenaTag& locked) {
    if (!is_kept(locked.options->contents)) {
      fail(Cause::invalid_state, "freeze: " + quoted_tag(tag) + " does not keep its contents");
    }
    if (!locked.memory.has_had_buffer()) return;
    auto options = std::make_shared<TagOptions>(*locked.options);
    options->contents = Contents::frozen;
    locked.freeze();
    state_->set_options(locked, std::move(options));
  });
}

VMM_INLINE void ArenaImpl::unfreeze(std::string_view tag) const {
  change_tag(*state_, tag, [&](const ArenaTag& locked) {
    if (locked.options->contents != Contents::frozen) return;
    auto options = std::make_shared<TagOptions>(*locked.options);
    options->contents = Contents::keep;
    options->retain = true;
    locked.unfreeze();
    state_->set_options(locked, std::move(options));
  });
}

VMM_INLINE void ArenaImpl::mark(const void* data, std::size_t size, Mark mark) const {
  if (size == 0) return;
  AllocatorImpl& allocator = *state_->allocator();
  const std::string tag = allocator.locate(data, size, "mark").tag;
  const std::shared_ptr<TagState> state = state_->state_of(tag);
  allocator.update_buffer(data, size, "mark", [&](const BufferLocation& buffer) {
    if (buffer.tag != tag) fail(Cause::invalid_argument, "mark: the buffer was freed");
    const std::size_t offset = address_of(data) - buffer.addresses.begin;
    state->mark(buffer.addresses.begin, {offset, offset + size}, mark);
  });
}

VMM_INLINE TagOptions ArenaImpl::options(std::string_view tag) const {
  return *state_->options_of(tag);
}

VMM_INLINE bool ArenaImpl::is_paused(std::string_view tag) const { return state_->is_paused(tag); }

VMM_INLINE bool ArenaImpl::is_frozen(std::string_view tag) const {
  const auto state = state_->find_state(tag);
  return state != nullptr && state->is_frozen();
}

VMM_INLINE std::uint64_t ArenaImpl::generation(std::string_view tag) const {
  const auto state = state_->find_state(tag);
  return state != nullptr ? state->generation() : 0;
}

VMM_INLINE void ArenaImpl::read_backup(void* to, const void* data, std::size_t size) const {
  if (size == 0) return;
  if (to == nullptr) fail(Cause::invalid_argument, "read_backup: the target is null");
  const auto read = [&](const ArenaTag& tag, BackupBlock* block, Range range, std::size_t offset) {
    if (block == nullptr) {
      fail(Cause::invalid_state,
           "read_backup: " + quoted_tag(tag.memory.name()) +
               (tag.state->is_paused() ? " did not keep all of those bytes" : " is not paused"));
    }
    read_block(*block, range, static_cast<std::byte*>(to) + offset);
  };
  for_each_saved_part(*state_, data, size, Saved::current, "read_backup", read);
}

VMM_INLINE std::span<const std::byte> ArenaImpl::view_backup(const void* data, std::size_t size,
                                                             Saved saved) const {
  if (size == 0) return {};
  const std::byte* start = nullptr;
  bool contiguous = true;
  const auto follow = [&](const ArenaTag&, BackupBlock* block, Range range, std::size_t offset) {
    const std::byte* part = block != nullptr ? find_in_host_memory(*block, range) : nullptr;
    if (offset == 0) start = part;
    contiguous = contiguous && part != nullptr && address_of(part) == address_of(start) + offset;
  };
  for_each_saved_part(*state_, data, size, saved,
                      saved == Saved::current ? "view_backup" : "view_retained_backup", follow);
  return contiguous ? std::span{start, size} : std::span<const std::byte>{};
}

VMM_INLINE void ArenaImpl::drop_backups(const Tags& tags) const {
  {
    TagLock lock{state_->allocator(), tags};
    lock.quiesce();
    for (const LockedTag& tag : lock.tags()) {
      const auto state = state_->find_state(tag.name());
      if (state != nullptr && !state->is_paused()) state->backups().discard();
    }
  }
  state_->backup_context().wait_for_background();
}

VMM_INLINE std::size_t ArenaImpl::host_bytes() const {
  return state_->backup_context().host_memory().cap()->used();
}

VMM_INLINE void ArenaImpl::set_max_host_bytes(std::size_t bytes) const {
  state_->backup_context().host_memory().cap()->set_limit(bytes);
}

}  // namespace vmm::detail
