#pragma once

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/account.hpp"
#include "vmm/detail/allocator/heap.hpp"
#include "vmm/detail/chunk_table.hpp"
#include "vmm/detail/file_descriptor.hpp"
#include "vmm/detail/mutex.hpp"
#include "vmm/stats.hpp"

namespace vmm::detail {

template <Backend B>
struct Tag;

inline std::string quoted_tag(std::string_view name) { return "tag \"" + std::string(name) + '"'; }

/// What the layer above keeps for a span.
class Attachment {
 public:
  virtual ~Attachment() = default;
  /// These bytes were given up while the tag was paused or frozen. The books are locked.
  virtual void forget(Range range) noexcept = 0;
};

/// One reservation of a tag: a segment of its heap, or the home of a single buffer.
template <Backend B>
struct Span : Segment, std::enable_shared_from_this<Span<B>> {
  enum class Kind { heap, fixed, growable };

  Span(Tag<B>& owner, Kind what, const Device<B>& device, std::size_t size, std::size_t chunk_size,
       MemoryProperties properties, const Rights<B>& rights)
      : tag(owner),
        kind(what),
        chunks(device, size, chunk_size, properties, owner.funding, rights) {
    data = chunks.data();
    page = chunk_size;
    if (kind == Kind::heap) return;
    single.data = data;  // One by one: nvcc mistranslates designated initialisers here.
    single.size = chunks.size();
    single.segment = this;
    single.state = Block::State::busy;
    first = &single;
  }

  /// A descriptor to travel with an export.
  [[nodiscard]] FileDescriptor lend() {
    static_cast<void>(is_exported());
    std::array<int, 2> ends{-1, -1};
    const int result = ::pipe2(ends.data(), O_CLOEXEC);
    FileDescriptor kept{result == 0 ? ends[0] : result, "export"};
    FileDescriptor lent{ends[1], "export"};
    leases.push_back(std::move(kept));
    return lent;
  }

  /// Whether an export, or a mapping made from one, is still open in some process.
  [[nodiscard]] bool is_exported() {
    std::erase_if(leases, [](const FileDescriptor& lease) {
      pollfd state{.fd = lease.get(), .events = 0, .revents = 0};
      return ::poll(&state, 1, 0) == 1;
    });
    return !leases.empty();
  }

  Tag<B>& tag;
  const Kind kind;
  ChunkTable<B> chunks;
  Block single;
  /// Read ends of pipes whose write ends travel with each export, and hang up when all are closed.
  std::vector<FileDescriptor> leases;
  std::unique_ptr<Attachment> backup;
  Mutex resizing;  ///< Orders a growable buffer's decommits with its background commits.
  Range ahead;     ///< What is left to commit in the background. Under the books' lock.
};

template <Backend B>
Span<B>& span_of(const Block& block) noexcept {
  return static_cast<Span<B>&>(*block.segment);
}

/// The memory behind a block that is not live. That of a growable buffer is less than its size.
template <Backend B>
std::size_t committed_size(const Block& block) noexcept {
  return span_of<B>(block).kind == Span<B>::Kind::growable ? block.requested : block.size;
}

/// A tag's memory and state. The books' lock guards all but the atomics.
template <Backend B>
struct Tag {
  Tag(std::string_view text, const Device<B>& device, const Funding& shared)
      : name(text),
        funding{std::make_shared<Account>(unlimited, shared.resident,
                                          "the limit on " + quoted_tag(text)),
                std::make_shared<Account>(unlimited, nullptr, ""), shared.margin},
        rights(device) {}

  [[nodiscard]] std::size_t resident_bytes() const { return funding.resident->used(); }
  [[nodiscard]] std::size_t evicted_bytes() const {
    return excess(funding.committed->used(), resident_bytes());
  }
  [[nodiscard]] std::size_t cached_bytes() const noexcept {
    return paused ? 0 : heap.free_bytes() + retiring_bytes;
  }

  /// Keeps a block that is not live from everybody, until `release_held`.
  void hold(Block& block) noexcept {
    block.state = Block::State::held;
    held.push(block);
    counters.held_bytes += block.requested;
  }

  [[nodiscard]] Stats stats() const {
    Stats all = counters;
    all.resident_bytes = resident_bytes();
    all.paused_bytes = paused || sealed ? evicted_bytes() : 0;
    all.cached_bytes = cached_bytes();
    all.pending_bytes = heap.pending_bytes();
    retiring.find([&](const Block& block) {
      if (block.fence.is_pending()) all.pending_bytes += committed_size<B>(block);
      return false;
    });
    all.backup_bytes = backup_bytes;
    all.disk_bytes = disk_bytes;
    return all;
  }

  const std::string name;
  const Funding funding;
  MemoryProperties properties;
  Rights<B> rights;

  Stats counters;  ///< Those that `stats` does not work out.
  std::size_t peak_live_bytes = 0;
  std::atomic<std::size_t> backup_bytes{0};
  std::atomic<std::size_t> disk_bytes{0};

  std::map<std::uintptr_t, std::shared_ptr<Span<B>>> spans;
  Heap heap;
  std::size_t heap_addresses = 0;
  BlockList retiring;  ///< Freed single buffers that are still committed.
  std::size_t retiring_bytes = 0;
  BlockList held;
  BlockList deferred;  ///< Freed while the tag was sealed.

  bool used = false;  ///< It has had a buffer.
  bool paused = false;
  bool frozen = false;  ///< Mapped read-only.

  // See `Claim` and `Visit`.
  bool claimed = false;
  bool sealed = false;
  std::thread::id claimant;
  int visitors = 0;
};

}  // namespace vmm::detail
