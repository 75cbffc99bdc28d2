#pragma once

// Finds storage for pieces that have been laid out.

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "vmm/backup/backup.hpp"
#include "vmm/detail/crew.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// Whether a piece's storage is of a kind that `storage` allows, holds it, and wastes under 2%.
template <Backend B>
bool is_housed(const Piece<B>& piece, Storage storage) noexcept {
  if (piece.stored == 0) return !piece.slab && !piece.extent;
  if (!piece.has_storage() || storage == (piece.slab ? Storage::disk : Storage::host)) return false;
  const std::size_t size = piece.slab ? piece.slab->size() : piece.extent->size();
  return size >= piece.stored &&
         size <= round_up(piece.stored + piece.stored / 50, system_page_size());
}

/// Takes the storage for some pieces. All that cannot be had is refused before any page is touched.
template <Backend B>
class Housing {
 public:
  explicit Housing(Store<B>& store) noexcept : store_(store) {}

  /// Gives up a piece's present storage. Pieces of one backup must be added together, in order.
  void add(Backup<B>& backup, Piece<B>& piece, const TagOptions& options) {
    piece.slab.reset();
    piece.extent.reset();
    piece.digested = false;
    piece.on_trial = true;
    backup.recount();
    if (piece.stored == 0) return;
    // Packed sizes drift as data changes, and a little room saves pinning again.
    const std::size_t size = piece.stored + (piece.packed ? piece.stored / 100 : 0);
    tenants_.push_back({&backup, &piece, &options, round_up(size, system_page_size())});
  }

  /// Afterwards each piece has its extent, or a slab that is still to be touched and pinned.
  void take() {
    if (tenants_.empty()) return;
    store_.finish_cleaning();  // What is on its way back counts against every limit until then.
    const std::size_t host_bytes = choose();
    Charge charge{store_.host(), host_bytes};
    if (host_bytes != 0) check_host_has(host_bytes, "back up");
    take_extents();
    for (auto first = tenants_.begin(); first != tenants_.end();) {
      const auto last = std::find_if(first, tenants_.end(), [&](const Tenant& tenant) {
        return tenant.backup != first->backup;
      });
      take_slabs({first, last}, charge);
      first = last;
    }
  }

 private:
  struct Tenant {
    Backup<B>* backup;
    Piece<B>* piece;
    const TagOptions* options;
    std::size_t size;
    bool on_disk = false;
  };

  /// Decides what goes to disk, and returns the bytes that do not.
  std::size_t choose() {
    std::size_t host_bytes = 0;
    for (const Tenant& tenant : tenants_) {
      if (tenant.options->storage == Storage::host) host_bytes += tenant.size;
    }
    // Spilling leaves the machine room for staging, and to go on working.
    const std::size_t room =
        std::min(store_.host()->room(), excess(available_host_memory(), 1_GiB));
    for (Tenant& tenant : tenants_) {
      if (tenant.options->storage == Storage::host) continue;
      tenant.on_disk = tenant.options->storage == Storage::disk || host_bytes + tenant.size > room;
      if (!tenant.on_disk) host_bytes += tenant.size;
    }
    return host_bytes;
  }

  void take_extents() {
    std::map<std::string, std::vector<Tenant*>> by_directory;
    for (Tenant& tenant : tenants_) {
      if (tenant.on_disk) by_directory[tenant.options->directory].push_back(&tenant);
    }
    for (const auto& [directory, tenants] : by_directory) {
      std::size_t total = 0;
      for (const Tenant* tenant : tenants) total += tenant->size;
      const auto file = std::make_shared<const DiskFile>(directory, total);
      Range range;
      for (const Tenant* tenant : tenants) {
        range = {range.end, range.end + tenant->size};
        tenant->piece->extent = std::make_unique<DiskExtent>(file, range);
        tenant->backup->recount();
      }
    }
  }

  /// From one mapping, so that a buffer which is kept whole and plain has a contiguous backup.
  void take_slabs(std::span<Tenant> tenants, Charge& charge) {
    std::size_t total = 0;
    for (const Tenant& tenant : tenants) {
      if (!tenant.on_disk) total += round_up(tenant.size, huge_page_size);
    }
    if (total == 0) return;
    HostPages pages = store_.map(total);
    for (const Tenant& tenant : tenants) {
      if (tenant.on_disk) continue;
      tenant.piece->slab = store_.cut(pages, tenant.size, charge.split(tenant.size));
    }
    tenants.front().backup->recount();
  }

  Store<B>& store_;
  std::vector<Tenant> tenants_;
};

/// Touches slabs on many threads, in order, while one thread pins them. More threads that pin would
/// only queue up in the driver.
template <Backend B>
class Pinner {
 public:
  Pinner(const Store<B>& store, const std::vector<Slab<B>*>& slabs)
      : device_(store.device()),
        strips_(strips_of(slabs)),
        crew_(strips_.size(), store.threads(), [this](std::size_t job, std::size_t /*worker*/) {
          strips_[job].slab->touch(strips_[job].range);
        }) {}

  void pin_next() {
    Slab<B>* slab = strips_[next_].slab;
    while (next_ < strips_.size() && strips_[next_].slab == slab) ++next_;
    crew_.wait_for(next_);
    slab->pin(device_);
  }

 private:
  struct Strip {
    Slab<B>* slab;
    Range range;
  };

  /// Small enough for all threads to share the first slab, so that copying starts early.
  static std::vector<Strip> strips_of(const std::vector<Slab<B>*>& slabs) {
    constexpr std::size_t size = 2 * huge_page_size;
    std::vector<Strip> strips;
    for (Slab<B>* slab : slabs) {
      for (std::size_t at = 0; at < slab->size(); at += size) {
        strips.push_back({slab, {at, std::min(at + size, slab->size())}});
      }
    }
    return strips;
  }

  const Device<B>& device_;
  const std::vector<Strip> strips_;
  std::size_t next_ = 0;
  Crew crew_;
};

}  // namespace vmm::detail
