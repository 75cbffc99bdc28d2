#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "vmm/detail/quota/account.hpp"
#include "vmm/detail/region/chunk_memory.hpp"

namespace vmm::detail {

/// Device memory that one side of a swap has evicted, and that the other side is going to use.
///
/// The driver clears memory that is released, and copies wait for that. So a chunk is kept here if
/// one of its size and properties is wanted, and is released otherwise. Since every chunk that is
/// kept will be taken, keeping it never makes a swap run out of memory. It stays charged to the
/// quota meanwhile. Not thread-safe.
class ReusableChunks {
 public:
  /// Notes that `take_or_create` will be called for such a chunk. All accounts that are given to
  /// this class must have the same parent.
  void want(std::size_t size, MemoryProperties properties, const Account& resident) {
    if (!account_) account_ = resident.make_sibling();
    Kind* kind = find(size, properties);
    if (kind == nullptr) kind = &kinds_.emplace_back(Kind{size, properties});
    if (++kind->wanted > kind->kept.capacity()) kind->kept.reserve(2 * kind->wanted);
  }

  /// Takes the memory out of a chunk that is about to be destroyed, if it is wanted.
  void offer(ChunkMemory& memory) noexcept {
    Kind* kind = find(memory.allocation().size(), memory.allocation().properties());
    if (kind == nullptr || kind->kept.size() == kind->wanted) return;
    kind->kept.push_back(memory.take_device_chunk());  // `want` has made room.
    kind->kept.back().resident.move_to(account_);      // It has no limit.
  }

  /// Returns a chunk that was kept, now charged to `resident`, or else the result of `create()`.
  template <class Create>
  [[nodiscard]] std::shared_ptr<ChunkMemory> take_or_create(
      std::size_t size, MemoryProperties properties, const std::shared_ptr<Account>& resident,
      Create create) {
    Kind* kind = find(size, properties);
    if (kind == nullptr || kind->wanted == 0) return create();
    std::shared_ptr<ChunkMemory> memory;
    if (kind->kept.empty()) {
      memory = create();
    } else {
      DeviceChunk& chunk = kind->kept.back();
      chunk.resident.move_to(resident);
      memory =
          std::make_shared<ChunkMemory>(std::move(chunk.resident), std::move(chunk.allocation));
      kind->kept.pop_back();
    }
    --kind->wanted;
    return memory;
  }

  [[nodiscard]] std::size_t kept_bytes() const { return account_ ? account_->used() : 0; }

  /// Releases a chunk to the driver if more than `bytes` are kept, and returns whether it has.
  bool release_one_if_over(std::size_t bytes) {
    if (kept_bytes() <= bytes) return false;
    std::ranges::find_if(kinds_, [](const Kind& kind) {
      return !kind.kept.empty();
    })->kept.pop_back();
    return true;
  }

 private:
  struct Kind {
    std::size_t size;
    MemoryProperties properties;
    std::size_t wanted = 0;  ///< Those in `kept` included.
    std::vector<DeviceChunk> kept = {};
  };

  [[nodiscard]] Kind* find(std::size_t size, MemoryProperties properties) noexcept {
    const auto found = std::ranges::find_if(kinds_, [&](const Kind& kind) {
      return kind.size == size && kind.properties == properties;
    });
    return found != kinds_.end() ? &*found : nullptr;
  }

  std::shared_ptr<Account> account_;
  std::vector<Kind> kinds_;
};

}  // namespace vmm::detail
