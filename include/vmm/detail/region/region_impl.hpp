#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "vmm/any_backend.hpp"
#include "vmm/detail/base/mutex.hpp"
#include "vmm/detail/base/range.hpp"
#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/detail/region/access_list.hpp"
#include "vmm/detail/region/accounts.hpp"
#include "vmm/reservation.hpp"

namespace vmm::detail {

/// Identifies the memory of a chunk. Aliases have the same id, also while they are evicted, and it
/// expires when the last of them is decommitted.
using ChunkId = std::weak_ptr<const void>;

/// A reservation and its chunks: what `Region` is, and what the allocator is built on. It is the
/// one place where driver calls are rolled back, so every change is all or nothing. Thread-safe,
/// and queries never wait for the driver. Unless a function takes a `Wait`, the caller sees to it
/// that no work uses what is unmapped.
///
///     absent --commit--> mapped --unmap--> unmapped --evict--> evicted
///                          ^-------------------'-----restore------'
///
/// A range stands for the chunks that it touches.
class RegionImpl {
 public:
  struct Chunk {
    Range range;
    ChunkId id;
    bool is_aliased;
  };

  /// `chunk_size` is a multiple of the granularity. The last chunk may be shorter.
  RegionImpl(const AnyDevice& device, std::size_t size, std::size_t chunk_size,
             MemoryProperties properties, Accounts accounts, AccessList access);
  RegionImpl(const RegionImpl&) = delete;
  RegionImpl& operator=(const RegionImpl&) = delete;
  /// Waits for the device if anything is mapped.
  ~RegionImpl();

  [[nodiscard]] std::byte* data() const noexcept {
    return static_cast<std::byte*>(reservation_.data());
  }
  [[nodiscard]] std::size_t size() const noexcept { return reservation_.size(); }
  [[nodiscard]] std::size_t chunk_size() const noexcept { return chunk_size_; }
  [[nodiscard]] Range whole() const noexcept { return {0, size()}; }

  /// The range of a user's call that takes whole chunks only. Throws if it cuts one.
  [[nodiscard]] Range whole_chunks(std::size_t offset, std::size_t bytes,
                                   const char* operation) const;

  // A chunk is committed unless it is absent.
  [[nodiscard]] std::size_t committed_bytes() const;
  [[nodiscard]] bool is_committed(Range range) const;
  /// Neighbours are joined.
  [[nodiscard]] std::vector<Range> committed(Range range) const;
  [[nodiscard]] std::vector<Chunk> committed_chunks(Range range) const;
  /// Empty if there is none.
  [[nodiscard]] Range first_committed_chunk(Range range) const;
  /// The committed memory that only `regions` have, with aliases counted once.
  [[nodiscard]] static std::size_t exclusive_bytes(std::span<const RegionImpl* const> regions);

  void commit(Range range);
  void decommit(Range range);

  /// The contents stay, so `restore` undoes this.
  void unmap(Range range);
  /// Gives back the memory of unmapped chunks. It cannot be undone.
  void evict(Range range) noexcept;
  /// Maps unmapped and evicted chunks again. Returns those that got new memory.
  std::vector<Range> restore(Range range);

  /// See `Region::alias`.
  void alias(std::size_t offset, const RegionImpl& source, std::size_t source_offset,
             std::size_t bytes, Wait wait);

  [[nodiscard]] AccessList access() const;
  /// Applies to mapped chunks now, and to all others when they are mapped.
  void set_access(AccessList access);
  /// The same for one device. The others keep what they have when the change is made.
  void set_access(const AnyDevice& device, Access access);

  /// Has the chunks counted in other accounts, each with the same parent as the present one. They
  /// must all have memory, and no aliases. It makes no driver call.
  void move_charges(const Accounts& to);

  /// A descriptor for each chunk that has memory, in order.
  [[nodiscard]] std::vector<FileDescriptor> export_chunks() const;

  /// See `AddressRange::renew`.
  void renew_addresses();

 private:
  struct Memory;
  struct Identity;
  struct Charges;
  struct UnmapOnExit;

  /// A committed chunk.
  struct Slot {
    std::shared_ptr<Identity> identity;
    std::shared_ptr<Memory> memory;  ///< Null while it is evicted.
    Mapping<AnyBackend> mapping;
    /// A rollback failed, and left it unmapped or with no access. It keeps its contents, and
    /// `is_committed` is false until `commit` or `restore` maps it.
    bool needs_remap = false;
  };
  using Slots = std::map<std::size_t, Slot>;  ///< By offset.

  [[nodiscard]] Range chunk_at(std::size_t offset) const noexcept;
  [[nodiscard]] Range rounded_out(Range range) const noexcept;
  template <class Table, class Visit>
  void for_each_slot(Table& slots, Range range, Visit visit) const;

  [[nodiscard]] Charges charge(std::size_t bytes) const;
  std::shared_ptr<Memory> create(Identity& identity, std::size_t bytes, Charges& charges) const;
  void map(std::size_t offset, Slot& slot);
  void set_access_locked(AccessList access);
  void unmap_locked(Range range);
  void undo_unmap(Range range) noexcept;
  void set_needs_remap(Slot& slot, bool needs_remap) noexcept;
  [[nodiscard]] Slots share(Range range, std::size_t offset) const;

  const AnyDevice device_;
  Reservation<AnyBackend> reservation_;
  const std::size_t chunk_size_;
  const MemoryProperties properties_;
  Accounts accounts_;
  // Changing what a query reads takes both locks, in this order.
  mutable Mutex change_mutex_;  // Held across driver calls.
  mutable Mutex query_mutex_;   // Held briefly.
  AccessList access_;
  Slots slots_;
  bool has_needed_remap_ = false;  ///< Any slot, ever. Under `query_mutex_`.
};

}  // namespace vmm::detail
