#pragma once

#include <string>
#include <string_view>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"

namespace vmm::detail {

/// See `PausableArena::move_buffer`.
inline void move_buffer_to(ArenaState& arena, const void* data, std::string_view target) {
  AllocatorImpl& allocator = *arena.allocator();
  const std::string source = allocator.locate(data, 0, "move_buffer").tag;
  if (source == target) return;
  allocator.add_tag(target);
  TagLock lock{arena.allocator(), {source, target}};
  lock.quiesce();
  const BufferLocation buffer = allocator.locate(data, 0, "move_buffer");
  if (buffer.tag != source || lock.tags().size() != 2) {
    fail(Cause::invalid_state, "move_buffer: another call has taken the buffer or its new tag");
  }
  const ArenaTag from = arena.tag(lock.tags().front());
  const ArenaTag to = arena.tag(lock.tags().back());
  for (const ArenaTag* tag : {&from, &to}) {
    if (tag->state->access() == Access::read_write) continue;
    fail(Cause::invalid_state,
         "move_buffer: " + quoted_tag(tag->memory.name()) + " is " + tag->state->state_name());
  }
  const LeaseBlock no_leases = from.block_leases("move_buffer");
  try {
    to.state->copy_segment(*buffer.segment, *from.state);
    from.memory.move_buffer(data, to.memory);
  } catch (...) {
    to.state->forget_segment(*buffer.segment);
    throw;
  }
  from.state->forget_segment(*buffer.segment);
}

}  // namespace vmm::detail
