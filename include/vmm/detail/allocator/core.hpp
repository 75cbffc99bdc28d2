#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "vmm/buffer.hpp"
#include "vmm/detail/allocator/books.hpp"
#include "vmm/detail/allocator/cache.hpp"
#include "vmm/detail/allocator/placement.hpp"
#include "vmm/detail/background.hpp"
#include "vmm/tags.hpp"

namespace vmm::detail {

/// Allocating and freeing: the state that an allocator shares with its buffers.
template <Backend B>
class Core final : public BufferSource {
 public:
  using NativeStream = typename B::Stream;

  Core(const Device<B>& device, std::shared_ptr<Account> quota, std::size_t margin,
       std::size_t cache_cap)
      : margin_(std::make_shared<std::atomic<std::size_t>>(margin)),
        books_(device, {.resident = std::move(quota), .margin = margin_}),
        cache_(books_, cache_cap) {}

  [[nodiscard]] const Device<B>& device() const noexcept { return books_.device(); }
  [[nodiscard]] Books<B>& books() noexcept { return books_; }
  [[nodiscard]] Cache<B>& cache() noexcept { return cache_; }
  [[nodiscard]] Background& background() noexcept { return background_; }
  [[nodiscard]] std::atomic<std::size_t>& margin() noexcept { return *margin_; }

  Ticket allocate(std::size_t size, std::string_view name, std::optional<NativeStream> stream) {
    try {
      typename Placement<B>::Request request{checked_round_up(size, block_alignment, "round")};
      if (stream) order(request, *stream);
      const bool in_graph = stream && !request.stream_id;
      auto notes = in_graph ? std::make_unique<BlockNotes>() : nullptr;

      Lock lock = books_.lock();
      Tag<B>& tag = books_.tag(name);
      books_.admit(tag, lock);
      if (size == 0) return {};
      request.alone = tag.properties.shareable || (!stream && size >= device().granularity());
      books_.prepare_to_open();
      // Before a large block is cut up, it pays to learn what other streams have passed.
      const std::size_t page = device().granularity();
      const std::size_t slack = size < page ? 8 * page : size / 32;
      Block* block =
          request.alone ? nullptr : tag.heap.take(request.size, request.stream_id, slack);
      if (block == nullptr) block = &Placement<B>{books_, cache_, tag, lock, request}.run();
      books_.open(*block, size);
      if (in_graph) notes->in_graph = true;
      block->notes = std::move(notes);
      return {block->data, block->serial};
    } catch (Error& error) {
      add_context(error, "allocate " + format_size(size) + " in " + quoted_tag(name));
      throw;
    }
  }

  /// Waits for the device. If that throws, the buffer is still live.
  void free(Ticket ticket) {
    Lock lock = books_.lock();
    Block& block = books_.buffer_at(ticket.data, ticket.serial, "deallocate");
    Tag<B>& tag = span_of<B>(block).tag;
    if (block.notes && block.notes->in_graph) return hold(block);
    if (tag.sealed || tag.resident_bytes() != 0) {
      const Rights<B> rights = tag.rights;
      while_leaving(block, lock, [&] { rights.settle(); });
    }
    block.fence = {};
    books_.close(block);
    cache_.accept(block, lock);
  }

  void free(Ticket ticket, NativeStream stream) {
    Fence fence = fence_after(stream);
    Lock lock = books_.lock();
    Block& block = books_.buffer_at(ticket.data, ticket.serial, "deallocate");
    if (!fence.is_pending() || (block.notes && block.notes->in_graph)) return hold(block);
    if (block.notes && !block.notes->uses.empty()) {
      fence = fence_after_uses(block, fence, lock);
    }
    span_of<B>(block).tag.heap.expect(fence.stream);
    block.fence = fence;
    books_.close(block);
    cache_.accept(block, lock);
  }

  void abandon(Ticket ticket) noexcept override {
    if (device().quietly([&] { free(ticket); })) return;
    device().quietly([&] {
      const Lock lock = books_.lock();
      Block* block = books_.buffer_around(ticket.data);
      if (block != nullptr && block->serial == ticket.serial) hold(*block);
    });
  }

  void record_use(const void* data, NativeStream stream) {
    const Fence fence = fence_after(stream);
    const Lock lock = books_.lock();
    BlockNotes& notes = books_.buffer_holding(data, 0, "record_use").annotate();
    notes.uses.add(fence);
    if (!fence.is_pending()) notes.in_graph = true;
  }

  void release_held(const Tags& tags) {
    Lock lock = books_.lock();
    for (auto& [name, tag] : books_.tags()) {
      if (tag.held.front() == nullptr || !tags.contains(name)) continue;
      // Only those held before the wait: a later one may belong to a graph that is being captured.
      BlockList blocks = std::exchange(tag.held, {});
      try {
        const Rights<B> rights = tag.rights;
        const Unlocked unlocked{lock};
        rights.settle();
      } catch (...) {
        while (Block* block = pop(blocks)) tag.held.push(*block);
        throw;
      }
      while (Block* block = pop(blocks)) {
        tag.counters.held_bytes -= block->requested;
        block->fence = {};
        cache_.accept(*block, lock);
      }
    }
  }

  /// Frees what was freed while the tag was sealed.
  void accept_deferred(Tag<B>& tag, Lock& lock) noexcept {
    BlockList blocks = std::exchange(tag.deferred, {});
    while (Block* block = pop(blocks)) {
      // Giving up the lock lets the heap forget streams.
      if (block->fence.is_pending() &&
          !device().quietly([&] { tag.heap.expect(block->fence.stream); })) {
        tag.hold(*block);
        continue;
      }
      cache_.accept(*block, lock);
    }
  }

 private:
  static Block* pop(BlockList& list) noexcept {
    Block* block = list.front();
    if (block != nullptr) list.remove(*block);
    return block;
  }

  void order(typename Placement<B>::Request& request, NativeStream stream) {
    request.stream = stream;
    request.stream_id = B::identify(device().context(), stream);
    if constexpr (!B::tracks_streams) {
      // The handle may mean another stream by now, so wait for all that was freed under it.
      if (request.stream_id) {
        cache_.timelines().block(stream,
                                 {*request.stream_id, std::numeric_limits<std::uint64_t>::max()});
      }
    }
  }

  /// No fence if the stream is capturing.
  Fence fence_after(NativeStream stream) {
    const std::optional<std::uint64_t> id = B::identify(device().context(), stream);
    return id ? cache_.timelines().signal(stream, *id) : Fence{};
  }

  [[gnu::noinline]] Fence fence_after_uses(Block& block, Fence fence, Lock& lock) {
    FenceSet uses = block.notes->uses;
    uses.add(fence);
    while_leaving(block, lock, [&] { fence = cache_.timelines().join(uses); });
    return fence;
  }

  /// Runs `step` unlocked, while a second free of the block is refused.
  template <class Step>
  static void while_leaving(Block& block, Lock& lock, Step step) {
    struct Restore {
      Block& block;
      ~Restore() { block.state = Block::State::live; }
    };
    block.state = Block::State::leaving;
    const Restore restore{block};
    const Unlocked unlocked{lock};
    step();
  }

  void hold(Block& block) noexcept {
    books_.close(block);
    span_of<B>(block).tag.hold(block);
  }

  std::shared_ptr<std::atomic<std::size_t>> margin_;
  Books<B> books_;
  Cache<B> cache_;
  Background background_;  // Last, so that its tasks end before the rest does.
};

}  // namespace vmm::detail
