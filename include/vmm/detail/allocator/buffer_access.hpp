#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>

#include "vmm/detail/allocator/registry.hpp"
#include "vmm/detail/allocator/tag_lock.hpp"

namespace vmm::detail {

/// Checks the two ends of a copy, and keeps their tags from being changed while it lives. An end
/// that is null, or in none of the registry's buffers, is not checked. It is made and destroyed
/// under the registry's lock.
class BufferAccess {
 public:
  BufferAccess(Registry& registry, Lock& lock, const void* to, const void* from, std::size_t size,
               const char* operation) {
    // No tag is pinned during a wait: the call that is waited for may want both tags.
    while (Tag* busy = find_quiesced_tag(registry, to, from)) {
      refuse_wait_in_callback(*busy, operation);
      registry.wait_until_open(*busy, lock);
    }
    if (Tag* tag = check(registry, to, size, Access::read_write, operation)) {
      target_.emplace(registry, *tag);
    }
    if (Tag* tag = check(registry, from, size, Access::read, operation)) {
      source_.emplace(registry, *tag);
    }
  }

 private:
  /// The other call may be waiting for this one: at the barrier of a group, or in a callback.
  static void refuse_wait_in_callback(const Tag& tag, const char* operation) {
    if (!tag.is_in_operation || !TagLock::is_held_by_this_thread()) return;
    Registry::refuse_reentry(tag);
    fail(Cause::invalid_state, operation + (": " + quoted_tag(tag.name)) +
                                   " is being paused or resumed, which a callback cannot wait for");
  }

  static Tag* find_quiesced_tag(Registry& registry, const void* to, const void* from) {
    for (const void* data : std::array{to, from}) {
      const Block* block = registry.find_buffer(data);
      if (block != nullptr && block->segment->tag().quiesced) return &block->segment->tag();
    }
    return nullptr;
  }

  /// Returns the tag of the buffer that `data` points into, or null.
  static Tag* check(Registry& registry, const void* data, std::size_t size, Access needed,
                    const char* operation) {
    const Block* block = registry.find_buffer(data);
    if (block == nullptr) return nullptr;
    const std::size_t offset = address_of(data) - address_of(block->data);
    check_within(offset, size, usable_size(*block), operation);
    Segment& segment = *block->segment;
    Tag& tag = segment.tag();
    if (tag.access() < needed) {
      fail(Cause::invalid_state,
           operation + (": " + quoted_tag(tag.name)) + " is " + tag.state_name());
    }
    if (needed == Access::read_write && segment.region.is_read_only()) {
      fail(Cause::invalid_state,
           operation + (": the memory at " + format_address(data)) + " is read-only");
    }
    if (segment.kind == Segment::Kind::growable &&
        !segment.region.is_committed({offset, offset + size})) {
      fail(Cause::invalid_state, operation + (": " + std::to_string(size)) + " bytes at offset " +
                                     std::to_string(offset) + " are not all committed");
    }
    return &tag;
  }

  std::optional<TagPin> target_;
  std::optional<TagPin> source_;
};

}  // namespace vmm::detail
