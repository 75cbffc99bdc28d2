#pragma once

// The part of `AllocatorImpl` that deals with captures: the blocks that a graph or a refused wait
// keeps from being freed.

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/allocator_impl.hpp"
#include "vmm/detail/allocator/cache.hpp"
#include "vmm/detail/allocator/registry.hpp"
#include "vmm/detail/base/inline.hpp"

namespace vmm::detail {

VMM_INLINE void AllocatorImpl::free_listed(Tag& tag, BlockList Tag::* list, Lock& lock) {
  if ((tag.*list).front() == nullptr) return;
  // Only those from before the wait: a later one may belong to a graph that is being captured.
  BlockList blocks = std::exchange(tag.*list, {});
  try {
    const AccessList users = tag.access_list;
    const Unlocked unlocked{lock};
    users.synchronize();
  } catch (...) {
    while (Block* block = blocks.pop()) (tag.*list).push(*block);
    if (list == &Tag::postponed) has_postponed_ = true;
    throw;
  }
  while (Block* block = blocks.pop()) {
    tag.counters.held_bytes -= block->requested;
    block->fence = {};
    cache_->put(*block, lock);
  }
}

VMM_INLINE void AllocatorImpl::release_held(const Tags& tags) {
  Lock lock = registry_->lock();
  std::vector<std::string> names;  // A tag can be removed while the lock is given up.
  for (const Tag* tag : registry_->find_tags(tags)) {
    if (tag->held.front() != nullptr || tag->postponed.front() != nullptr) {
      names.push_back(tag->name);
    }
  }
  for (const std::string& name : names) {
    for (const auto list : {&Tag::held, &Tag::postponed}) {
      if (Tag* tag = registry_->find_tag(name)) free_listed(*tag, list, lock);
    }
  }
}

VMM_INLINE std::optional<CaptureExclusions> AllocatorImpl::exclude_captures_to_free(
    const Tag& tag) {
  return tag.access_list.exclude_captures_or_postpone([weak = weak_from_this()] {
    if (const std::shared_ptr<AllocatorImpl> allocator = weak.lock()) allocator->free_postponed();
  });
}

VMM_INLINE bool AllocatorImpl::free_postponed() noexcept {
  if (!has_postponed_) return false;
  bool has_freed = false;
  device_.quietly([&] {
    Lock lock = registry_->lock();
    std::vector<std::string> names;
    registry_->for_each_tag_with_memory([&](const Tag& tag) {
      if (tag.postponed.front() != nullptr) names.push_back(tag.name);
    });
    for (const std::string& name : names) {
      Tag* tag = registry_->find_tag(name);
      if (tag == nullptr || tag->postponed.front() == nullptr) continue;
      const auto no_captures = exclude_captures_to_free(*tag);
      if (!no_captures) continue;
      free_listed(*tag, &Tag::postponed, lock);
      has_freed = true;
    }
    bool is_any_left = false;
    registry_->for_each_tag_with_memory(
        [&](const Tag& tag) { is_any_left = is_any_left || tag.postponed.front() != nullptr; });
    has_postponed_ = is_any_left;
  });
  return has_freed;
}

VMM_INLINE CaptureExclusions AllocatorImpl::exclude_captures(const Tags& tags) {
  std::vector<AnyDevice> devices{device_};
  {
    const Lock lock = registry_->lock();
    for (const Tag* tag : registry_->find_tags(tags)) tag->access_list.add_devices_to(devices);
  }
  CaptureExclusions exclusions = exclude_captures_on(std::move(devices));
  free_postponed();
  return exclusions;
}

}  // namespace vmm::detail
