#pragma once

#include <atomic>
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

class ChunkMemory;
class ReusableChunks;
struct HostChunk;

/// Where new chunks get their memory.
enum class Target {
  device,
  host,
  device_or_host,  ///< The device as far as it, the margin and the quotas go.
};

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
/// A chunk that has host memory is *offloaded*, whether it is mapped or not.
///
/// A range stands for the chunks that it touches.
class RegionImpl {
 public:
  struct Chunk {
    Range range;
    ChunkId id;
    bool is_aliased;
    bool is_offloaded;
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
  /// It passes over offloaded chunks. Empty if there is none.
  [[nodiscard]] Range first_device_chunk(Range range) const;
  /// Neighbours are joined.
  [[nodiscard]] std::vector<Range> offloaded(Range range) const;
  /// The committed memory that only `regions` have, with aliases counted once.
  [[nodiscard]] static std::size_t exclusive_bytes(std::span<const RegionImpl* const> regions);

  void commit(Range range, Target target = Target::device);
  void decommit(Range range);

  /// The contents stay, so `restore` undoes this.
  void unmap(Range range);
  /// Gives back the memory of unmapped chunks, but not of those in `except`, which is in order. It
  /// cannot be undone. `reusable` is offered the memory first.
  void evict(Range range, std::span<const Range> except = {},
             ReusableChunks* reusable = nullptr) noexcept;
  /// Maps unmapped and evicted chunks again. Returns those that got new memory. What comes from
  /// `reusable` still has another region's bytes.
  std::vector<Range> restore(Range range, Target target = Target::device,
                             ReusableChunks* reusable = nullptr);
  /// Tells `reusable` which chunks a `restore` of the whole region would take from it.
  void want_evicted_chunks(ReusableChunks& reusable) const;

  // For a `Relocation`. A chunk is named by its offset.

  /// Memory that is charged to this region's accounts, and that no chunk has yet.
  [[nodiscard]] std::shared_ptr<ChunkMemory> create_on_device(std::size_t bytes) const;
  [[nodiscard]] std::shared_ptr<ChunkMemory> adopt(HostChunk chunk) const;
  [[nodiscard]] bool is_shareable() const noexcept { return properties_.shareable; }
  /// Null unless the chunk has any.
  [[nodiscard]] std::shared_ptr<ChunkMemory> memory_at(std::size_t offset) const;
  /// Maps `memory`, which has the chunk's contents, in place of its own. After a failure the chunk
  /// has either of the two, and may be unmapped.
  void replace(std::size_t offset, std::shared_ptr<ChunkMemory> memory);
  /// Undoes a `replace`, finished or not. The chunk has `memory` again in any case. If this returns
  /// false, it is not usable until `restore` maps it.
  [[nodiscard]] bool put_back(std::size_t offset, std::shared_ptr<ChunkMemory> memory) noexcept;

  /// See `PausableArena::view_offloaded`.
  [[nodiscard]] std::span<const std::byte> view_offloaded(Range bytes) const;

  /// See `Region::alias`.
  void alias(std::size_t offset, const RegionImpl& source, std::size_t source_offset,
             std::size_t bytes, Wait wait);

  [[nodiscard]] AccessList access() const;
  /// Applies to mapped chunks now, and to all others when they are mapped.
  void set_access(AccessList access);
  /// The same for one device. The others keep what they have when the change is made.
  void set_access(const AnyDevice& device, Access access);
  /// From now on no device may write, whatever access it is given. See `WritableAlias`.
  void make_read_only();
  [[nodiscard]] bool is_read_only() const noexcept { return is_read_only_; }

  /// Has the chunks counted in other accounts, each with the same parent as the present one. They
  /// must all have memory, and no aliases. It makes no driver call.
  void move_charges(const Accounts& to);

  /// A descriptor for each chunk that has memory, in order.
  [[nodiscard]] std::vector<FileDescriptor> export_chunks() const;

  /// See `AddressRange::renew`.
  void renew_addresses();

 private:
  struct Identity;
  struct Charges;
  struct UnmapOnExit;

  /// A committed chunk.
  struct Slot {
    std::shared_ptr<Identity> identity;
    std::shared_ptr<ChunkMemory> memory;  ///< Null while it is evicted. Queries read it.
    Mapping<AnyBackend> mapping;
    /// A rollback failed, and left it unmapped or with no access. It keeps its contents, and
    /// `is_committed` is false until `commit` or `restore` maps it.
    bool needs_remap = false;
    /// Its memory comes from a `restore` that failed, so the next one still reports it as new.
    bool has_new_memory = false;
    /// What a failed `put_back` has left mapped in place of `memory`. It is charged until unmapped.
    std::shared_ptr<ChunkMemory> displacing = {};

    [[nodiscard]] bool is_offloaded() const noexcept;
    void unmap();
  };
  using Slots = std::map<std::size_t, Slot>;  ///< By offset.

  [[nodiscard]] Range chunk_at(std::size_t offset) const noexcept;
  [[nodiscard]] Range rounded_out(Range range) const noexcept;
  template <class Table, class Visit>
  void for_each_slot(Table& slots, Range range, Visit visit) const;

  [[nodiscard]] Charges charge(std::size_t bytes) const;
  [[nodiscard]] std::shared_ptr<ChunkMemory> create(std::size_t bytes, Charges& charges) const;
  [[nodiscard]] std::vector<std::shared_ptr<ChunkMemory>> create(std::span<const Range> chunks,
                                                                 Target target) const;
  /// Returns the old memory.
  std::shared_ptr<ChunkMemory> set_memory(Slot& slot, std::shared_ptr<ChunkMemory> memory) noexcept;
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
  std::atomic<bool> is_read_only_ = false;
  Slots slots_;
  bool has_needed_remap_ = false;  ///< Any slot, ever. Under `query_mutex_`.
};

}  // namespace vmm::detail
