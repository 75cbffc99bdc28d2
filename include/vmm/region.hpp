#pragma once

#include <cstddef>
#include <memory>

#include "vmm/detail/arithmetic.hpp"
#include "vmm/detail/chunk_size.hpp"
#include "vmm/detail/chunk_table.hpp"
#include "vmm/device.hpp"
#include "vmm/quota.hpp"

namespace vmm {

struct RegionOptions {
  /// The unit in which memory comes and goes: a multiple of the granularity. Zero picks chunks of
  /// up to 256 MiB, which suit a region that is committed whole.
  std::size_t chunk_size = 0;
  Quota quota = {};
  MemoryProperties properties = {};
};

namespace detail {

/// The range of a user's call that takes whole chunks only, so that no neighbour's bytes are lost.
template <Backend B>
Range whole_chunks(const ChunkTable<B>& table, std::size_t offset, std::size_t size,
                   const char* operation) {
  check_within(offset, size, table.size(), operation);
  if (offset != table.size()) check_aligned(offset, table.chunk_size(), operation);
  if (offset + size != table.size()) check_aligned(size, table.chunk_size(), operation);
  return {offset, offset + size};
}

/// Checks and runs a user's call of `alias`.
template <Backend B>
void alias_chunks(ChunkTable<B>& table, std::size_t offset, const ChunkTable<B>& source,
                  std::size_t source_offset, std::size_t size, Wait wait) {
  if (table.chunk_size() != source.chunk_size()) {
    fail(Cause::invalid_argument, "alias: chunks of " + format_size(source.chunk_size()) +
                                      " cannot stand in for chunks of " +
                                      format_size(table.chunk_size()));
  }
  whole_chunks(source, source_offset, size, "alias");
  table.alias(whole_chunks(table, offset, size, "alias"), source, source_offset, [&] {
    if (wait == Wait::device) table.rights().settle();
  });
}

}  // namespace detail

/// Owns a range of addresses, and puts memory behind any part of it or takes it away. Every call
/// does all its work or none, and is thread-safe.
template <Backend B>
class Region {
 public:
  /// Reserves at least `size` bytes and commits none.
  Region(const Device<B>& device, std::size_t size, const RegionOptions& options = {})
      : device_(device) {
    size = detail::checked_round_up(size, device.granularity(), "reserve");
    detail::checked_round_up(options.chunk_size, 1, "chunk_size");
    detail::check_aligned(options.chunk_size, device.granularity(), "chunk_size");
    if (size == 0) return;
    table_ = std::make_unique<detail::ChunkTable<B>>(
        device, size,
        options.chunk_size != 0 ? options.chunk_size : detail::chunk_size_for(device, size),
        options.properties, detail::Funding{.resident = detail::account_of(options.quota)},
        detail::Rights<B>{device});
  }

  [[nodiscard]] void* data() const noexcept { return table_ ? table_->data() : nullptr; }
  [[nodiscard]] std::size_t size() const noexcept { return table_ ? table_->size() : 0; }
  [[nodiscard]] std::size_t chunk_size() const noexcept {
    return table_ ? table_->chunk_size() : 0;
  }
  [[nodiscard]] std::size_t committed_bytes() const {
    return table_ ? table().committed_bytes() : 0;
  }

  [[nodiscard]] bool is_committed(std::size_t offset, std::size_t bytes) const {
    detail::check_within(offset, bytes, size(), "is_committed");
    return bytes == 0 || table().is_committed({offset, offset + bytes});
  }

  /// Commits every chunk that the bytes touch. Those committed already keep their contents.
  void commit(std::size_t offset, std::size_t bytes) {
    detail::check_within(offset, bytes, size(), "commit");
    if (bytes != 0) table().commit({offset, offset + bytes});
  }
  void commit() { commit(0, size()); }

  /// Gives back whole chunks; a range that cuts one is an error.
  void decommit(std::size_t offset, std::size_t bytes, Wait wait = Wait::device) {
    detail::check_within(offset, bytes, size(), "decommit");
    if (bytes == 0) return;
    const detail::Range range = detail::whole_chunks(table(), offset, bytes, "decommit");
    if (wait == Wait::device && !table().committed(range).empty()) table().rights().settle();
    table().decommit(range);
  }
  void decommit() { decommit(0, size()); }

  /// Points whole chunks at the memory behind committed chunks of `source`, which may be this
  /// region. A chunk that points there already costs no driver call. Memory is charged once, and
  /// lives for as long as any chunk points at it.
  void alias(std::size_t offset, const Region& source, std::size_t source_offset, std::size_t bytes,
             Wait wait = Wait::device) {
    if (source.device_ != device_) {
      detail::fail(Cause::invalid_argument, "alias: the source is on another device");
    }
    detail::alias_chunks(table(), offset, source.table(), source_offset, bytes, wait);
  }

  /// Waits for the device, then sets one device's rights on present and future chunks.
  void set_access(const Device<B>& device, Access access) {
    const detail::Rights<B> rights = table().rights();
    if (committed_bytes() != 0) rights.settle();
    table().set_rights(rights.with(device, access));
  }

 private:
  [[nodiscard]] detail::ChunkTable<B>& table() const {
    static_cast<void>(device_.context());
    if (!table_) detail::fail(Cause::invalid_state, "the region is empty");
    return *table_;
  }

  Device<B> device_;
  std::unique_ptr<detail::ChunkTable<B>> table_;
};

}  // namespace vmm
