#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "vmm/detail/arena/arena_impl-inl.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/group/group_impl.hpp"
#include "vmm/detail/group/group_operation.hpp"

namespace vmm::detail {

/// For tags that a failure has left paused in only some arenas: pauses them in all, or else resumes
/// them in all.
inline void bring_in_step(std::span<const std::shared_ptr<ArenaState>> arenas, const Tags& tags,
                          PauseOptions options) {
  options.confirm = nullptr;  // The user's call has failed.
  const auto try_to_run = [&](const Tags* out, const Tags* in) {
    return arenas.front()->device().quietly(
        [&] { GroupOperation{arenas, TagSelection{out, in}}.run(options); });
  };
  if (!try_to_run(&tags, nullptr)) try_to_run(nullptr, &tags);
}

VMM_INLINE void GroupImpl::add(const ArenaImpl& arena) {
  if (std::ranges::find(arenas_, arena.state()) != arenas_.end()) {
    fail(Cause::invalid_argument, "an arena is in the group twice");
  }
  arenas_.push_back(arena.state());
}

VMM_INLINE std::vector<Report> GroupImpl::run(const Tags* out, const Tags* in,
                                              const PauseOptions& options) const {
  const char* name = in == nullptr ? "pause" : out == nullptr ? "resume" : "swap";
  for (const Tags* side : {out, in}) {
    if (side != nullptr) require_known(*side, name);
  }
  return run(TagSelection{out, in}, options);
}

VMM_INLINE std::vector<Report> GroupImpl::resume(const Tags& tags) const {
  require_known(tags, "resume");
  return run(TagSelection::to_resume_on_device(tags), {});
}

VMM_INLINE std::vector<Report> GroupImpl::offload(const Tags& tags, std::size_t bytes) const {
  require_known(tags, "offload");
  for (const auto& arena : arenas_) require_offloading(arena->device().capabilities());
  return run(TagSelection::to_relocate(tags, {Location::host, bytes}), {});
}

VMM_INLINE void GroupImpl::require_known(const Tags& tags, const char* operation) const {
  std::vector<const AllocatorImpl*> allocators;
  allocators.reserve(arenas_.size());
  for (const auto& arena : arenas_) allocators.push_back(arena->allocator().get());
  AllocatorImpl::require_known(allocators, tags, operation);
}

VMM_INLINE std::vector<Report> GroupImpl::run(const TagSelection& selection,
                                              const PauseOptions& options) const {
  GroupOperation operation{arenas_, selection};
  try {
    return operation.run(options);
  } catch (...) {
    const Tags divided = operation.divided_tags();
    if (!divided.names().empty()) bring_in_step(arenas_, divided, options);
    throw;
  }
}

}  // namespace vmm::detail
