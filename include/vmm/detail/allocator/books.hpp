#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "vmm/detail/allocator/block_table.hpp"
#include "vmm/detail/allocator/tag.hpp"
#include "vmm/detail/mutex.hpp"

namespace vmm::detail {

using Lock = std::unique_lock<Mutex>;

/// Gives up a lock for a scope: for driver calls, waits and users' code.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

/// An allocator's tags and live buffers, under one lock that is never held across a driver call.
/// The functions that do not take it need it held.
template <Backend B>
class Books {
 public:
  Books(const Device<B>& device, Funding funding) : device_(device), funding_(std::move(funding)) {}

  [[nodiscard]] const Device<B>& device() const noexcept { return device_; }

  [[nodiscard]] Lock lock() {
    static_cast<void>(device_.context());  // In a forked child the mutex may never be unlocked.
    if (!mutex_.try_lock()) contend();
    return {mutex_, std::adopt_lock};
  }

  /// For ending what this process has begun, which must work during exit too.
  [[nodiscard]] Lock lock_to_clean_up() noexcept { return Lock{mutex_}; }

  template <class Predicate>
  void wait(Lock& lock, Predicate until) {
    lock.mutex()->wait(changed_, until);
  }
  void notify() noexcept { changed_.notify_all(); }

  /// Tags are never removed, so references to them stay good.
  [[nodiscard]] auto& tags() noexcept { return tags_; }

  [[nodiscard]] Tag<B>* find_tag(std::string_view name) {
    const auto found = tags_.find(name);
    return found != tags_.end() ? &found->second : nullptr;
  }

  Tag<B>& tag(std::string_view name) {
    if (last_tag_ == nullptr || last_tag_->name != name) last_tag_ = &find_or_add(name);
    return *last_tag_;
  }

  /// Waits until the tag is not sealed.
  void await(Tag<B>& tag, Lock& lock) {
    if (!tag.sealed) return;
    refuse_reentry(tag);
    wait(lock, [&] { return !tag.sealed; });
  }

  /// The same, and then throws unless the tag can take more memory.
  void admit(Tag<B>& tag, Lock& lock) {
    await(tag, lock);
    if (tag.paused || tag.frozen) refuse_memory(tag);
  }

  /// A thread must not wait for itself.
  static void refuse_reentry(const Tag<B>& tag) {
    if (tag.claimed && tag.claimant == std::this_thread::get_id()) {
      fail(Cause::invalid_state,
           quoted_tag(tag.name) + " is busy with the call that this callback is part of");
    }
  }

  void add_span(const std::shared_ptr<Span<B>>& span) {
    span->tag.spans.emplace(address_of(span->data), span);
    span->tag.counters.reserved_bytes += span->chunks.size();
  }

  /// Unlocks while the span is destroyed.
  void remove_span(Span<B>& span, Lock& lock) noexcept {
    span.tag.counters.reserved_bytes -= span.chunks.size();
    auto entry = span.tag.spans.extract(address_of(span.data));
    const Unlocked unlocked{lock};
    entry = {};
  }

  /// After this, `open` cannot fail.
  void prepare_to_open() { live_.reserve_one(); }

  /// Enters a block as a user's buffer.
  void open(Block& block, std::size_t requested) noexcept {
    Tag<B>& tag = span_of<B>(block).tag;
    block.state = Block::State::live;
    block.requested = requested;
    block.serial = ++last_serial_;
    live_.insert(block);
    tag.used = true;
    tag.counters.live_bytes += requested;
    ++tag.counters.live_buffers;
    tag.peak_live_bytes = std::max(tag.peak_live_bytes, tag.counters.live_bytes);
  }

  void close(Block& block) noexcept {
    Tag<B>& tag = span_of<B>(block).tag;
    block.state = Block::State::leaving;
    live_.erase(block);
    tag.counters.live_bytes -= block.requested;
    --tag.counters.live_buffers;
  }

  /// The buffer that starts at `data`. A `serial` of zero matches any.
  Block& buffer_at(const void* data, std::uint64_t serial, const char* operation) {
    Block* block = live_.find(data);
    if (block != nullptr && block->state == Block::State::live &&
        (serial == 0 || serial == block->serial)) {
      return *block;
    }
    refuse_pointer(data, operation);
  }

  /// The buffer that holds all `size` bytes at `data`.
  Block& buffer_holding(const void* data, std::size_t size, const char* operation) {
    Block* block = buffer_around(data);
    if (block == nullptr) {
      fail(Cause::invalid_argument, operation + (": " + format_address(data)) +
                                        " is not in a live buffer of this allocator");
    }
    check_within(address_of(data) - address_of(block->data), size, extent_of(*block), operation);
    return *block;
  }

  /// The bytes of a live block that its user may touch.
  static std::size_t extent_of(const Block& block) noexcept {
    return span_of<B>(block).kind == Span<B>::Kind::growable ? block.size : block.requested;
  }

  [[nodiscard]] Block* buffer_around(const void* pointer) {
    const std::uintptr_t address = address_of(pointer);
    for (auto& entry : tags_) {
      const auto after = entry.second.spans.upper_bound(address);
      if (after == entry.second.spans.begin()) continue;
      const auto& [base, span] = *std::prev(after);
      if (address - base >= span->chunks.size()) continue;
      Block* block = block_near(*span, address - base);
      while (block->range().end <= address - base) block = block->after;
      const bool live = block->state == Block::State::live;
      return live && address - address_of(block->data) < extent_of(*block) ? block : nullptr;
    }
    return nullptr;
  }

 private:
  /// Sleeping costs more than the holder needs. Eager spinning is no better: it moves the books to
  /// another core's cache for every call. So each attempt waits twice as long as the last.
  [[gnu::noinline]] void contend() {
    using Clock = std::chrono::steady_clock;
    for (std::chrono::microseconds delay{1}; delay.count() <= 64; delay *= 2) {
      for (const Clock::time_point until = Clock::now() + delay; Clock::now() < until;) continue;
      if (mutex_.try_lock()) return;
    }
    mutex_.lock();
  }

  [[gnu::noinline]] Tag<B>& find_or_add(std::string_view name) {
    if (Tag<B>* known = find_tag(name)) return *known;
    return tags_.try_emplace(std::string(name), name, device_, funding_).first->second;
  }

  [[noreturn]] static void refuse_memory(const Tag<B>& tag) {
    fail(Cause::invalid_state, quoted_tag(tag.name) + (tag.paused ? " is paused" : " is frozen"));
  }

  [[noreturn]] void refuse_pointer(const void* data, const char* operation) {
    const bool inside = live_.find(data) == nullptr && buffer_around(data) != nullptr;
    fail(Cause::invalid_argument,
         operation + (": " + format_address(data)) +
             (inside ? " lies inside a buffer, not at its start"
                     : " is not a live buffer: it was freed already, or is not this allocator's"));
  }

  /// A block at or before `offset`. Only segments of small blocks have long lists, and in those a
  /// live block starts within a page.
  Block* block_near(const Span<B>& span, std::size_t offset) const noexcept {
    if (span.first->range().end > offset) return span.first;
    const std::size_t floor = excess(offset, device_.granularity());
    for (offset = round_down(offset, block_alignment); offset > floor; offset -= block_alignment) {
      if (Block* block = live_.find(span.data + offset)) return block;
    }
    return span.first;
  }

  const Device<B> device_;
  const Funding funding_;
  Mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, Tag<B>, std::less<>> tags_;
  Tag<B>* last_tag_ = nullptr;
  BlockTable live_;
  std::uint64_t last_serial_ = 0;
};

/// Keeps a tag from being sealed while its memory is changed with the books unlocked. Made and
/// destroyed under the lock.
template <Backend B>
class Visit {
 public:
  Visit(Books<B>& books, Tag<B>& tag) noexcept : books_(books), tag_(tag) { ++tag_.visitors; }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    if (--tag_.visitors == 0 && tag_.sealed) books_.notify();
  }

 private:
  Books<B>& books_;
  Tag<B>& tag_;
};

}  // namespace vmm::detail
