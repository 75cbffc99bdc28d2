#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "vmm/backend/host.hpp"
#include "vmm/detail/allocator/allocator_impl-inl.hpp"
#include "vmm/detail/arena/arena_impl.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/buffer_move.hpp"
#include "vmm/detail/arena/early_save.hpp"
#include "vmm/detail/arena/file_load.hpp"
#include "vmm/detail/arena/operation.hpp"
#include "vmm/detail/arena/saved_buffer.hpp"
#include "vmm/detail/arena/tag_change.hpp"
#include "vmm/detail/arena/transfer_impl-inl.hpp"
#include "vmm/detail/backup/backup_mover.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/codec/cpu_kernels.hpp"

namespace vmm::detail {

/// `needers` is the subject of the error's sentence, with its verb.
inline void require_kernels(const ArenaState& arena, const char* needers) {
  if (arena.backup_context().has_kernels()) return;
  fail(Cause::unavailable,
       needers + std::string(" the arena to be made with {.kernels = vmm::gpu_kernels()}"));
}

/// Throws unless the arena can do what `options` ask.
inline void check_tag_options(const ArenaState& arena, std::string_view tag,
                              const TagOptions& options) try {
  if (options.detect_changes || options.verify || select_codec(options) != CodecId::plain) {
    require_kernels(arena, "detect_changes, pack and verify need");
  }
  if (options.overflow) require_offloading(arena.device().capabilities());
  check_storage(arena.backup_context(), options);
} catch (Error& error) {
  add_context(error, "configure " + quoted_tag(tag));
  throw;
}

/// Gives a tag the options that `make` returns for its present ones.
template <class Make>
void replace_options(ArenaState& arena, std::string_view name, Make make) {
  arena.allocator()->add_tag(name);
  // Only an unfreeze waits for the device, and a capturing thread is refused if it comes to that.
  const auto state = arena.find_state(name);
  CaptureExclusions no_captures;
  if (state && state->is_frozen() && !captures_of(arena.device()).is_this_thread_capturing()) {
    no_captures = arena.allocator()->exclude_captures(name);
  }
  TagChange change{arena, name};
  change.run([&](const ArenaTag& tag) {
    auto options = std::make_shared<TagOptions>(make(*tag.options));
    if (options->contents != Contents::frozen && tag.state->is_frozen()) {
      change.make_hook_due();
      tag.unfreeze();
    }
    arena.set_options(tag, std::move(options));
  });
}

inline void launch_on_host_stream(void* stream, std::function<void()> task) {
  Host::launch(static_cast<Host::Stream>(stream), std::move(task));
}

VMM_INLINE Kernels host_kernels() { return cpu_kernels<launch_on_host_stream>(); }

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

VMM_INLINE Report ArenaImpl::resume(const Tags& tags, const ResumeOptions& options) const {
  const TagSelection selection = options.keep_offloaded ? TagSelection{nullptr, &tags}
                                                        : TagSelection::to_resume_on_device(tags);
  Operation operation{state_, selection, options.order, options.confirm};
  operation.wait_for_room_with(options.wait_for_room);
  return operation.run();
}

VMM_INLINE TransferImpl ArenaImpl::start(const Tags* out, const Tags* in,
                                         const ResumeOptions& options) const {
  return TransferImpl{
      std::make_unique<Operation>(state_, TagSelection{out, in}, options.order, options.confirm)};
}

VMM_INLINE Report ArenaImpl::release(const Tags& tags, std::size_t bytes,
                                     const PauseOptions& options) const {
  return Operation{state_, TagSelection{&tags, nullptr}}.run(options, {bytes});
}

VMM_INLINE Report ArenaImpl::prepare(const Tags& tags, const PauseOptions& options,
                                     std::size_t bytes) const {
  return save_early(*state_, tags, options, EarlySave::storage, {bytes});
}

VMM_INLINE Report ArenaImpl::offload(const Tags& tags, std::size_t bytes) const {
  require_offloading(state_->device().capabilities());
  return Operation{state_, TagSelection::to_relocate(tags, {Location::host, bytes})}.run();
}

VMM_INLINE Report ArenaImpl::relocate(std::span<const ByteRange> ranges, Location to) const {
  require_offloading(state_->device().capabilities());
  const RelocationRequest request{to, unlimited, ranges};
  std::set<std::string> names;
  for (const ByteRange bytes : ranges) {
    if (is_empty(bytes)) continue;
    names.insert(locate_bytes(*state_->allocator(), bytes, request.name()).tag);
  }
  if (names.empty()) return {};
  const Tags tags{std::vector<std::string>{names.begin(), names.end()}};
  return Operation{state_, TagSelection::to_relocate(tags, request)}.run();
}

VMM_INLINE void ArenaImpl::prepare_offload(const Tags& tags, std::size_t bytes) const try {
  std::vector<HostChunkPool::Request> requests;
  {
    TagLock lock{state_->allocator(), tags};
    lock.quiesce();
    const RelocationRequest request{Location::host, bytes};
    RelocationPlan plan{*state_->allocator(), request};
    for (const LockedTag& tag : lock.tags()) {
      if (!is_paused(tag.name())) add_host_requests(plan.choose(state_->tag(tag)), requests);
    }
  }
  HostChunkPool& pool = state_->allocator()->host_chunks();
  pool.prepare(requests);
  state_->backup_cache().admit_spares(pool.spare_bytes());
} catch (Error& error) {
  add_context(error, "prepare_offload");
  throw;
}

VMM_INLINE std::span<const std::byte> ArenaImpl::view_offloaded(const void* data,
                                                                std::size_t size) const {
  if (size == 0) return {};
  const RegionImpl& region = *state_->allocator()->locate(data, size, "view_offloaded").segment;
  const std::size_t offset = address_of(data) - address_of(region.data());
  return region.view_offloaded({offset, offset + size});
}

VMM_INLINE Report ArenaImpl::save_ahead(const Tags& tags, const PauseOptions& options) const {
  require_kernels(*state_, "save_ahead needs");
  return save_early(*state_, tags, options, EarlySave::contents);
}

VMM_INLINE Report ArenaImpl::load(std::span<const LoadRange> ranges) const {
  require_kernels(*state_, "load needs");
  try {
    return FileLoad{*state_, ranges}.run();
  } catch (Error& error) {
    add_context(error, "load");
    throw;
  }
}

VMM_INLINE void ArenaImpl::set_hooks(ArenaHooks hooks) const {
  state_->set_hooks(std::move(hooks));
}

VMM_INLINE void ArenaImpl::configure(std::string_view tag, TagOptions options) const {
  check_tag_options(*state_, tag, options);
  replace_options(*state_, tag, [&](const TagOptions&) { return std::move(options); });
}

VMM_INLINE void ArenaImpl::update(std::string_view tag,
                                  const std::function<void(TagOptions&)>& change) const {
  if (!change) fail(Cause::invalid_argument, "update: the function is empty");
  replace_options(*state_, tag, [&](TagOptions options) {
    change(options);
    check_tag_options(*state_, tag, options);
    return options;
  });
}

VMM_INLINE void ArenaImpl::move_buffer(const void* data, std::string_view tag) const {
  move_buffer_to(*state_, data, tag);
}

VMM_INLINE void ArenaImpl::remove_tag(std::string_view tag) const {
  const CaptureExclusions no_captures = state_->allocator()->exclude_captures(tag);
  TagChange change{*state_, tag};
  change.run([&](const ArenaTag& locked) {
    change.make_hook_due();
    LeaseBlock no_leases = locked.block_leases("remove_tag");
    locked.memory.free_everything();
    no_leases.make_permanent();
    state_->remove(locked.memory);
  });
}

VMM_INLINE void ArenaImpl::freeze(std::string_view tag) const {
  const CaptureExclusions no_captures = state_->allocator()->exclude_captures(tag);
  TagChange change{*state_, tag};
  change.run([&](const ArenaTag& locked) {
    change.make_hook_due();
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
  const CaptureExclusions no_captures = state_->allocator()->exclude_captures(tag);
  TagChange change{*state_, tag};
  change.run([&](const ArenaTag& locked) {
    change.make_hook_due();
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
    if (buffer.tag != tag) fail(Cause::invalid_argument, "mark: the buffer was freed or moved");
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
  SavedBuffer{*state_, data, size, "read_backup"}.read(static_cast<std::byte*>(to));
}

VMM_INLINE std::span<const std::byte> ArenaImpl::view_backup(const void* data, std::size_t size,
                                                             Saved saved) const {
  if (size == 0) return {};
  const char* operation = saved == Saved::current ? "view_backup" : "view_retained_backup";
  return SavedBuffer{*state_, data, size, operation}.view(saved);
}

VMM_INLINE std::size_t ArenaImpl::move_backups(const Tags& tags, Storage to) const try {
  if (to == Storage::spill) fail(Cause::invalid_argument, "the storage must be host or disk");
  std::size_t moved = 0;
  {
    TagLock lock{state_->allocator(), tags};
    lock.quiesce();
    std::vector<ArenaTag> targets;  // With options of their own, which the mover points to.
    BackupMover mover{state_->backup_context()};
    for (const LockedTag& locked : lock.tags()) {
      if (!state_->find_state(locked.name())) continue;
      ArenaTag tag = state_->tag(locked);
      auto options = std::make_shared<TagOptions>();
      options->storage = to;
      options->directory = tag.options->directory;
      tag.options = options;
      targets.push_back(tag);
      tag.backups().for_each_backup([&](Backup& backup) { mover.add(backup, *options); });
    }
    moved = mover.run();
    state_->backup_cache().admit(targets);
  }
  state_->backup_context().wait_for_background();
  return moved;
} catch (Error& error) {
  add_context(error, "move_backups");
  throw;
}

VMM_INLINE void ArenaImpl::drop_backups(const Tags& tags) const {
  {
    TagLock lock{state_->allocator(), tags};
    lock.quiesce();
    for (const LockedTag& tag : lock.tags()) {
      const auto state = state_->find_state(tag.name());
      if (state == nullptr || state->is_paused()) continue;
      state->backups().discard();
      state->end_views();
    }
  }
  state_->allocator()->host_chunks().drop_spares(unlimited);
  state_->backup_context().wait_for_background();
}

VMM_INLINE std::size_t ArenaImpl::host_bytes() const {
  return state_->backup_context().host_memory().cap()->used();
}

VMM_INLINE void ArenaImpl::set_max_host_bytes(std::size_t bytes) const {
  state_->backup_context().host_memory().cap()->set_limit(bytes);
}

}  // namespace vmm::detail
