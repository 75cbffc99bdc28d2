#pragma once

#include <cstddef>
#include <string>

#include "vmm/detail/allocator/registry.hpp"
#include "vmm/detail/base/json.hpp"
#include "vmm/stats.hpp"

namespace vmm::detail {

inline std::string json_of(const Stats& stats) {
  return JsonList{}
      .add("live_buffers", stats.live_buffers)
      .add("live_bytes", stats.live_bytes)
      .add("resident_bytes", stats.resident_bytes)
      .add("paused_bytes", stats.paused_bytes)
      .add("cached_bytes", stats.cached_bytes)
      .add("pending_bytes", stats.pending_bytes)
      .add("held_bytes", stats.held_bytes)
      .add("reserved_bytes", stats.reserved_bytes)
      .add("backup_bytes", stats.backup_bytes)
      .add("disk_bytes", stats.disk_bytes)
      .add("offloaded_bytes", stats.offloaded_bytes)
      .object();
}

/// Null for addresses with no memory behind them.
inline const char* state_of(const Block& block) noexcept {
  switch (block.state) {
    case Block::State::live:
    case Block::State::freeing: return "live";
    case Block::State::held: return "held";
    case Block::State::free: return block.fence.is_pending() ? "pending" : "cached";
    default: return nullptr;
  }
}

/// Neighbouring blocks in the same state make one run, so the text stays small.
inline std::string json_of(const Segment& segment) {
  using Kind = Segment::Kind;
  JsonList runs;
  for (const Block* block = segment.first; block != nullptr; block = block->after) {
    const char* state = state_of(*block);
    if (state == nullptr) continue;
    const std::size_t begin = range_of(*block).begin;
    while (block->after != nullptr && state_of(*block->after) == state) block = block->after;
    const Range run{begin, range_of(*block).end};
    for (const Range committed : segment.region.committed(run)) {
      const Range part = overlap(run, committed);
      runs.add(JsonList{}
                   .add("offset", part.begin)
                   .add("size", part.size())
                   .add("state", json_string(state))
                   .object());
    }
  }
  JsonList offloaded;
  for (const Range range : segment.region.offloaded(segment.region.whole())) {
    offloaded.add(JsonList{}.add("offset", range.begin).add("size", range.size()).object());
  }
  return JsonList{}
      .add("address", json_string(format_address(segment.data)))
      .add("size", segment.region.size())
      .add("chunk_size", segment.chunk_size)
      .add("kind", json_string(segment.kind == Kind::heap    ? "heap"
                               : segment.kind == Kind::fixed ? "buffer"
                                                             : "growable"))
      .add("runs", runs.array())
      .add("offloaded", offloaded.array())
      .object();
}

/// The registry is locked.
inline std::string json_of(Registry& registry) {
  JsonList tags;
  for (const auto& [name, tag] : registry.tags()) {
    JsonList regions;
    for (const auto& entry : tag.segments) regions.add(json_of(*entry.second));
    tags.add(JsonList{}
                 .add("name", json_string(name))
                 .add("state", json_string(tag.state_name()))
                 .add("stats", json_of(tag.stats()))
                 .add("regions", regions.array())
                 .object());
  }
  return JsonList{}
      .add("backend", json_string(traits_of(registry.device()).name))
      .add("device", std::to_string(registry.device().ordinal()))
      .add("tags", tags.array())
      .object();
}

}  // namespace vmm::detail
