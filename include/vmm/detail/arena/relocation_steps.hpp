#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/allocator/tag_lock.hpp"
#include "vmm/detail/arena/arena_state.hpp"
#include "vmm/detail/arena/backup_eviction.hpp"
#include "vmm/detail/arena/relocation_plan.hpp"
#include "vmm/detail/backup/reporter.hpp"

namespace vmm::detail {

/// The steps that offload memory of some locked tags or bring it back, and the rollback from each.
/// `Operation` puts them in order. A tag among them that is paused is being resumed by it.
class RelocationSteps {
 public:
  RelocationSteps(ArenaState& arena, TagLock& lock, Reporter& reporter,
                  std::span<const ArenaTag> tags, const RelocationRequest& request)
      : arena_(arena), lock_(lock), reporter_(reporter), tags_(tags), request_(request) {}

  /// Runs the hooks, stops the tags from changing, waits until no work uses them, and frees their
  /// cache, which is not worth moving. A pause has done all that already.
  void quiesce(const ArenaHooks& hooks) {
    std::vector<ArenaTag> in_use;
    for (const ArenaTag& tag : tags_) {
      if (!tag.state->is_paused()) in_use.push_back(tag);
    }
    if (in_use.empty()) return;
    const auto timer = reporter_.waiting();
    notified_.reserve(in_use.size());
    for (const ArenaTag& tag : in_use) {
      if (tag.options->before_unmap) tag.options->before_unmap();
      notified_.push_back(tag);
    }
    if (hooks.before_unmap) hooks.before_unmap(names_of(in_use));
    lock_.quiesce(memory_of(in_use));
    for (const ArenaTag& tag : in_use) {
      tag.memory.synchronize();
      const std::size_t before = tag.memory.resident_bytes();
      tag.memory.trim_cache();
      reporter_.report().released_bytes += before - tag.memory.resident_bytes();
    }
  }

  /// Chooses the chunks, and gets new memory for those that have to move. While the device is full
  /// it calls `wait_for_room`, if there is one.
  void take_required_memory(const std::function<bool()>& wait_for_room) {
    RelocationPlan plan{*arena_.allocator(), request_};
    for (const ArenaTag& tag : tags_) parts_.push_back({&tag, plan.choose(tag)});
    if (request_.to == Location::host) return take_host_memory();
    for (Part& part : parts_) {
      if (request_.is_optional_for(*part.tag->options)) continue;
      for (Relocation& chunk : part.chunks) take_device_memory(*part.tag, chunk, wait_for_room);
    }
  }

  /// Gives the room that is left to the tags that may overflow, and forgets what does not fit.
  void take_optional_memory() {
    for (Part& part : parts_) {
      std::size_t too_large = unlimited;
      for (Relocation& chunk : part.chunks) {
        if (chunk.has_target() || chunk.size() >= too_large) continue;
        try {
          take_device_memory(*part.tag, chunk, {});
        } catch (const OutOfMemory& error) {
          if (!is_device_shortage(error)) throw;
          too_large = chunk.size();
        }
      }
      std::erase_if(part.chunks, [](const Relocation& chunk) { return !chunk.has_target(); });
    }
  }

  /// Copies everything before it remaps anything. That can fail, and can be undone.
  void copy_and_remap() {
    for_each_chunk([&](const Relocation& chunk) { reporter_.expect(chunk.size()); });
    for_each_chunk([&](const Relocation& chunk) {
      const auto timer = reporter_.copying();
      chunk.copy(arena_.device());
      reporter_.advance(chunk.size());
    });
    for_each_chunk([&](Relocation& chunk) {
      const auto timer = reporter_.mapping();
      chunk.remap();
    });
  }

  /// Gives back the old memory. That cannot fail, and cannot be undone.
  void finish() noexcept {
    std::size_t kept = 0;
    for (Part& part : parts_) {
      if (!part.chunks.empty()) part.tag->state->mark_relocated(request_.to);
      const bool keeps = request_.to == Location::device && part.tag->options->retain;
      for (Relocation& chunk : part.chunks) {
        const auto timer = reporter_.mapping();
        count(chunk.size());
        const std::shared_ptr<ChunkMemory> old = chunk.finish();
        if (keeps && arena_.device().quietly([&] { pool().keep(old->take_host_chunk()); })) {
          kept += chunk.size();
        }
      }
    }
    parts_.clear();
    arena_.backup_cache().admit_spares(kept);
  }

  /// After a failure: gives each chunk its old memory. A tag that cannot be mapped again is paused.
  void roll_back() noexcept {
    for (Part& part : parts_) {
      TagState& state = *part.tag->state;
      for (Relocation& chunk : part.chunks) {
        if (chunk.roll_back() || state.is_paused()) continue;
        state.mark_paused_with_nothing_saved(part.tag->options->contents);
      }
    }
    parts_.clear();
  }

  /// The tags that have had their turn to run `before_unmap`.
  [[nodiscard]] const std::vector<ArenaTag>& notified_tags() const noexcept { return notified_; }

 private:
  /// What moves of one tag.
  struct Part {
    const ArenaTag* tag;
    std::vector<Relocation> chunks;
  };

  [[nodiscard]] HostChunkPool& pool() const noexcept { return arena_.allocator()->host_chunks(); }

  template <class Visit>
  void for_each_chunk(Visit visit) {
    for (Part& part : parts_) {
      for (Relocation& chunk : part.chunks) visit(chunk);
    }
  }

  void take_host_memory() {
    const auto timer = reporter_.pinning();
    std::vector<HostChunkPool::Request> requests;
    for (const Part& part : parts_) add_host_requests(part.chunks, requests);
    std::vector<HostChunk> taken;
    try {
      taken = pool().take(requests);
    } catch (const OutOfMemory& error) {
      if (!evict_resident_backups(arena_, error.requested())) throw;
      taken = pool().take(requests);
    }
    auto next = taken.begin();
    for_each_chunk(
        [&](Relocation& chunk) { chunk.set_target(chunk.region().adopt(std::move(*next++))); });
  }

  void take_device_memory(const ArenaTag& tag, Relocation& chunk,
                          const std::function<bool()>& wait_for_room) {
    while (!chunk.has_target()) {
      try {
        const auto timer = reporter_.mapping();
        chunk.set_target(tag.memory.with_room_from_cache(
            [&] { return chunk.region().create_on_device(chunk.size()); }));
      } catch (const OutOfMemory& error) {
        if (!is_device_shortage(error) || !wait_for_room || !wait_for_room()) throw;
      }
    }
  }

  void count(std::size_t bytes) noexcept {
    Report& report = reporter_.report();
    if (request_.to == Location::host) {
      report.released_bytes += bytes;
      report.saved_bytes += bytes;
      report.offloaded_bytes += bytes;
    } else {
      report.restored_bytes += bytes;
      report.loaded_bytes += bytes;
    }
  }

  ArenaState& arena_;
  TagLock& lock_;
  Reporter& reporter_;
  const std::span<const ArenaTag> tags_;
  const RelocationRequest& request_;
  std::vector<ArenaTag> notified_;
  std::vector<Part> parts_;
};

}  // namespace vmm::detail
