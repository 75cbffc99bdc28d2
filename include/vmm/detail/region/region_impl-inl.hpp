#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/base/inline.hpp"
#include "vmm/detail/quota/account.hpp"
#include "vmm/detail/region/chunk_memory.hpp"
#include "vmm/detail/region/margin.hpp"
#include "vmm/detail/region/region_impl.hpp"
#include "vmm/detail/region/reusable_chunks.hpp"

namespace vmm::detail {

/// What aliases share. It lasts through eviction, so that they are restored as aliases.
struct RegionImpl::Identity {
  Charge committed;
  std::weak_ptr<ChunkMemory> memory;
};

/// For memory that is about to be created.
struct RegionImpl::Charges {
  Charge resident;
  Charge margin;
};

/// Unmaps slots that did not get into `slots_`. Nobody has seen them, so there is nothing to wait
/// for.
struct RegionImpl::UnmapOnExit {
  const AnyDevice& device;
  Slots& slots;
  ~UnmapOnExit() {
    for (auto& entry : slots) device.quietly([&] { entry.second.unmap(); });
  }
};

VMM_INLINE bool RegionImpl::Slot::is_offloaded() const noexcept {
  return memory && memory->is_offloaded();
}

VMM_INLINE void RegionImpl::Slot::unmap() {
  mapping.unmap(Wait::none);
  displacing.reset();
}

VMM_INLINE Range RegionImpl::chunk_at(std::size_t offset) const noexcept {
  return {offset, std::min(offset + chunk_size_, size())};
}

VMM_INLINE Range RegionImpl::rounded_out(Range range) const noexcept {
  if (range.empty()) return {};
  return {round_down(range.begin, chunk_size_), std::min(round_up(range.end, chunk_size_), size())};
}

template <class Table, class Visit>
void RegionImpl::for_each_slot(Table& slots, Range range, Visit visit) const {
  range = rounded_out(range);
  for (auto it = slots.lower_bound(range.begin); it != slots.end() && it->first < range.end; ++it) {
    visit(chunk_at(it->first), it->second);
  }
}

VMM_INLINE RegionImpl::RegionImpl(const AnyDevice& device, std::size_t size, std::size_t chunk_size,
                                  MemoryProperties properties, Accounts accounts, AccessList access)
    : device_(device),
      reservation_(device,
                   traits_of(device).needs_equal_chunks ? round_up(size, chunk_size) : size),
      chunk_size_(chunk_size),
      properties_(properties),
      accounts_(std::move(accounts)),
      access_(std::move(access)) {}

// It waits once for all chunks. If that is refused, or a capture is announced, each mapping tries
// for itself.
VMM_INLINE RegionImpl::~RegionImpl() {
  device_.quietly([&] {
    const auto is_mapped = [](const auto& entry) {
      return static_cast<bool>(entry.second.mapping);
    };
    if (std::ranges::none_of(slots_, is_mapped)) return;
    const auto no_captures = access_.try_exclude_captures();
    if (!no_captures) return;
    access_.synchronize();
    for (auto& entry : slots_) entry.second.unmap();
  });
}

VMM_INLINE Range RegionImpl::whole_chunks(std::size_t offset, std::size_t bytes,
                                          const char* operation) const {
  check_within(offset, bytes, size(), operation);
  if (offset != size()) check_aligned(offset, chunk_size_, operation);
  if (offset + bytes != size()) check_aligned(bytes, chunk_size_, operation);
  return {offset, offset + bytes};
}

VMM_INLINE std::size_t RegionImpl::committed_bytes() const {
  const std::lock_guard lock{query_mutex_};
  const std::size_t last = round_down(size() - 1, chunk_size_);
  return slots_.size() * chunk_size_ - (slots_.contains(last) ? last + chunk_size_ - size() : 0);
}

VMM_INLINE bool RegionImpl::is_committed(Range range) const {
  const std::lock_guard lock{query_mutex_};
  // A buffer that has only grown has no gaps, so it needs no search.
  const std::size_t gapless_end = slots_.size() * chunk_size_;
  if (!has_needed_remap_ && !slots_.empty() &&
      slots_.rbegin()->first + chunk_size_ == gapless_end) {
    return range.empty() || range.end <= gapless_end;
  }
  for (range = rounded_out(range); range.begin < range.end; range.begin += chunk_size_) {
    const auto slot = slots_.find(range.begin);
    if (slot == slots_.end() || slot->second.needs_remap) return false;
  }
  return true;
}

VMM_INLINE std::vector<Range> RegionImpl::committed(Range range) const {
  std::vector<Range> ranges;
  const std::lock_guard lock{query_mutex_};
  for_each_slot(slots_, range, [&](Range chunk, const Slot&) { append(ranges, chunk); });
  return ranges;
}

VMM_INLINE std::vector<RegionImpl::Chunk> RegionImpl::committed_chunks(Range range) const {
  std::vector<Chunk> chunks;
  const std::lock_guard lock{query_mutex_};
  for_each_slot(slots_, range, [&](Range chunk, const Slot& slot) {
    chunks.push_back({chunk, slot.identity, slot.identity.use_count() > 1, slot.is_offloaded()});
  });
  return chunks;
}

VMM_INLINE Range RegionImpl::first_device_chunk(Range range) const {
  range = rounded_out(range);
  const std::lock_guard lock{query_mutex_};
  auto slot = slots_.lower_bound(range.begin);
  while (slot != slots_.end() && slot->second.is_offloaded()) ++slot;
  return slot != slots_.end() && slot->first < range.end ? chunk_at(slot->first) : Range{};
}

VMM_INLINE std::vector<Range> RegionImpl::offloaded(Range range) const {
  std::vector<Range> ranges;
  const std::lock_guard lock{query_mutex_};
  for_each_slot(slots_, range, [&](Range chunk, const Slot& slot) {
    if (slot.is_offloaded()) append(ranges, chunk);
  });
  return ranges;
}

VMM_INLINE std::size_t RegionImpl::exclusive_bytes(std::span<const RegionImpl* const> regions) {
  std::map<std::size_t, std::size_t> aliases_seen;  // By the address of the identity.
  std::size_t bytes = 0;
  for (const RegionImpl* region : regions) {
    const std::lock_guard lock{region->query_mutex_};
    for (const auto& [offset, slot] : region->slots_) {
      std::size_t& seen =
          aliases_seen.emplace(address_of(slot.identity.get()), std::size_t{0}).first->second;
      if (++seen == static_cast<std::size_t>(slot.identity.use_count())) {
        bytes += region->chunk_at(offset).size();
      }
    }
  }
  return bytes;
}

VMM_INLINE void RegionImpl::commit(Range range, Target target) {
  const std::lock_guard lock{change_mutex_};
  range = rounded_out(range);
  for_each_slot(slots_, range, [&](Range chunk, Slot& slot) {
    if (!slot.needs_remap || !slot.memory) return;
    slot.unmap();
    map(chunk.begin, slot);
    set_needs_remap(slot, false);
  });
  std::vector<Range> absent;
  for (std::size_t offset = range.begin; offset < range.end; offset += chunk_size_) {
    if (!slots_.contains(offset)) absent.push_back(chunk_at(offset));
  }
  Slots fresh;
  const UnmapOnExit undo{device_, fresh};
  auto chunk = absent.begin();
  for (std::shared_ptr<ChunkMemory>& memory : create(absent, target)) {
    Slot& slot = fresh[chunk->begin];
    slot.identity =
        std::make_shared<Identity>(Identity{Charge{accounts_.committed, chunk->size()}, memory});
    slot.memory = std::move(memory);
    map(chunk->begin, slot);
    ++chunk;
  }
  const std::lock_guard publish{query_mutex_};
  slots_.merge(fresh);
}

VMM_INLINE void RegionImpl::decommit(Range range) {
  const std::lock_guard lock{change_mutex_};
  unmap_locked(range);
  Slots gone;  // Released once `query_mutex_` is unlocked.
  const std::lock_guard publish{query_mutex_};
  range = rounded_out(range);
  for (auto it = slots_.lower_bound(range.begin); it != slots_.end() && it->first < range.end;) {
    gone.insert(slots_.extract(it++));
  }
}

VMM_INLINE void RegionImpl::unmap(Range range) {
  const std::lock_guard lock{change_mutex_};
  unmap_locked(range);
}

VMM_INLINE void RegionImpl::evict(Range range, std::span<const Range> except,
                                  ReusableChunks* reusable) noexcept {
  const std::lock_guard lock{change_mutex_};
  for_each_slot(slots_, range, [&](Range chunk, Slot& slot) {
    if (slot.mapping || touches(except, chunk)) return;
    const std::shared_ptr<ChunkMemory> memory = set_memory(slot, nullptr);
    if (reusable != nullptr && memory.use_count() == 1) reusable->offer(*memory);
  });
}

VMM_INLINE std::vector<Range> RegionImpl::restore(Range range, Target target,
                                                  ReusableChunks* reusable) {
  const std::lock_guard lock{change_mutex_};
  std::vector<Range> created;
  Slots fresh;
  const auto publish = [&](bool needs_remap) {
    for (auto& [offset, slot] : fresh) {
      if (!slot.mapping) continue;
      set_memory(slots_.at(offset), std::move(slot.memory));
      slots_.at(offset).mapping = std::move(slot.mapping);
      slots_.at(offset).has_new_memory = needs_remap && slot.has_new_memory;
      set_needs_remap(slots_.at(offset), needs_remap);
    }
  };
  try {
    const UnmapOnExit undo{device_, fresh};
    for_each_slot(slots_, range, [&](Range chunk, Slot& old) {
      if (old.needs_remap) old.unmap();
      if (old.mapping) return;
      Slot& slot = fresh[chunk.begin];
      slot.memory = old.identity->memory.lock();
      slot.has_new_memory = !slot.memory || old.has_new_memory;
      if (slot.has_new_memory) append(created, chunk);
      if (!slot.memory) {
        const auto create_one = [&] { return create({&chunk, 1}, target).front(); };
        slot.memory = reusable != nullptr ? reusable->take_or_create(chunk.size(), properties_,
                                                                     accounts_.resident, create_one)
                                          : create_one();
        old.identity->memory = slot.memory;
      }
      map(chunk.begin, slot);
    });
    publish(false);
  } catch (...) {
    publish(true);  // What could not be unmapped again must stay on record.
    throw;
  }
  return created;
}

VMM_INLINE void RegionImpl::want_evicted_chunks(ReusableChunks& reusable) const {
  // An importer or a network card may still reach the old memory.
  if (properties_.shareable || properties_.rdma) return;
  const std::lock_guard lock{query_mutex_};
  for_each_slot(slots_, whole(), [&](Range chunk, const Slot& slot) {
    // A shared chunk would be counted once for each alias.
    if (slot.memory || slot.identity.use_count() > 1) return;
    reusable.want(chunk.size(), properties_, *accounts_.resident);
  });
}

VMM_INLINE std::shared_ptr<ChunkMemory> RegionImpl::create_on_device(std::size_t bytes) const {
  Charges charges = charge(bytes);
  return create(bytes, charges);
}

VMM_INLINE std::shared_ptr<ChunkMemory> RegionImpl::adopt(HostChunk chunk) const {
  Charge offloaded{accounts_.offloaded, chunk.allocation.size()};
  return std::make_shared<ChunkMemory>(std::move(offloaded), std::move(chunk));
}

VMM_INLINE std::shared_ptr<ChunkMemory> RegionImpl::memory_at(std::size_t offset) const {
  const std::lock_guard lock{query_mutex_};
  const auto slot = slots_.find(offset);
  return slot != slots_.end() ? slot->second.memory : nullptr;
}

VMM_INLINE void RegionImpl::replace(std::size_t offset, std::shared_ptr<ChunkMemory> memory) {
  const std::lock_guard lock{change_mutex_};
  Slot& slot = slots_.at(offset);
  slot.unmap();
  slot.identity->memory = memory;
  set_memory(slot, std::move(memory));
  map(offset, slot);
  set_needs_remap(slot, false);
}

VMM_INLINE bool RegionImpl::put_back(std::size_t offset,
                                     std::shared_ptr<ChunkMemory> memory) noexcept {
  const std::lock_guard lock{change_mutex_};
  Slot& slot = slots_.find(offset)->second;
  slot.identity->memory = memory;
  if (slot.memory == memory) return true;
  slot.displacing = slot.memory;
  set_memory(slot, std::move(memory));
  const bool is_mapped = device_.quietly([&] {
    slot.unmap();
    map(offset, slot);
  });
  if (!is_mapped) device_.quietly([&] { slot.unmap(); });
  set_needs_remap(slot, !is_mapped);
  return is_mapped;
}

VMM_INLINE std::span<const std::byte> RegionImpl::view_offloaded(Range bytes) const {
  const std::lock_guard lock{change_mutex_};  // So that the memory stays this chunk's.
  const Range chunk = chunk_at(round_down(bytes.begin, chunk_size_));
  const std::shared_ptr<ChunkMemory> memory = memory_at(chunk.begin);
  if (!memory || !memory->is_offloaded()) return {};
  return {memory->host_view(device_) + (bytes.begin - chunk.begin), overlap(bytes, chunk).size()};
}

VMM_INLINE void RegionImpl::alias(std::size_t offset, const RegionImpl& source,
                                  std::size_t source_offset, std::size_t bytes, Wait wait) {
  if (chunk_size_ != source.chunk_size_) {
    fail(Cause::invalid_argument, "alias: chunks of " + format_size(source.chunk_size_) +
                                      " cannot replace chunks of " + format_size(chunk_size_));
  }
  const Range source_range = source.whole_chunks(source_offset, bytes, "alias");
  const Range range = whole_chunks(offset, bytes, "alias");
  Slots fresh = source.share(source_range, range.begin);
  const std::lock_guard lock{change_mutex_};
  std::vector<Range> replaced;
  for_each_slot(slots_, range, [&](Range chunk, const Slot& old) {
    if (old.identity == fresh.at(chunk.begin).identity && old.mapping) {
      fresh.erase(chunk.begin);
    } else {
      replaced.push_back(chunk);
    }
  });
  if (!replaced.empty() && wait == Wait::device) access_.synchronize();
  try {
    const UnmapOnExit undo{device_, fresh};
    for (const Range chunk : replaced) unmap_locked(chunk);
    for (auto& [start, slot] : fresh) map(start, slot);
    const std::lock_guard publish{query_mutex_};
    slots_.merge(fresh);
    for (auto& [start, slot] : fresh) std::swap(slots_.at(start), slot);
  } catch (...) {
    undo_unmap(range);
    throw;
  }
}

VMM_INLINE AccessList RegionImpl::access() const {
  const std::lock_guard lock{query_mutex_};
  return access_;
}

VMM_INLINE void RegionImpl::set_access(AccessList access) {
  const std::lock_guard lock{change_mutex_};
  set_access_locked(is_read_only_ ? access.limited_to(Access::read) : std::move(access));
}

VMM_INLINE void RegionImpl::set_access(const AnyDevice& device, Access access) {
  const std::lock_guard lock{change_mutex_};
  set_access_locked(access_.with(device, access));
}

VMM_INLINE void RegionImpl::make_read_only() {
  const std::lock_guard lock{change_mutex_};
  set_access_locked(access_.limited_to(Access::read));
  is_read_only_ = true;
}

VMM_INLINE void RegionImpl::set_access_locked(AccessList access) {
  try {
    for (auto& entry : slots_) access.apply(entry.second.mapping, access_);
  } catch (...) {
    for (auto& entry : slots_)
      device_.quietly([&] { access_.apply(entry.second.mapping, access); });
    throw;
  }
  const std::lock_guard publish{query_mutex_};
  access_ = std::move(access);
}

VMM_INLINE void RegionImpl::move_charges(const Accounts& to) {
  const std::lock_guard lock{change_mutex_};
  std::size_t on_host = 0;
  for (const Range range : offloaded(whole())) on_host += range.size();
  to.resident->take_over(*accounts_.resident, committed_bytes() - on_host);
  to.offloaded->take_over(*accounts_.offloaded, on_host);
  to.committed->take_over(*accounts_.committed, committed_bytes());
  for (auto& [offset, slot] : slots_) {
    slot.memory->charge().refund_to(slot.is_offloaded() ? to.offloaded : to.resident);
    slot.identity->committed.refund_to(to.committed);
  }
  accounts_ = to;
}

VMM_INLINE std::vector<FileDescriptor> RegionImpl::export_chunks() const {
  const std::lock_guard lock{change_mutex_};
  std::vector<FileDescriptor> descriptors;
  descriptors.reserve(slots_.size());
  for (const auto& [offset, slot] : slots_) {
    if (slot.memory) descriptors.emplace_back(slot.memory->allocation().to_descriptor(), "export");
  }
  return descriptors;
}

VMM_INLINE void RegionImpl::renew_addresses() { reservation_.range_->renew(); }

VMM_INLINE RegionImpl::Charges RegionImpl::charge(std::size_t bytes) const {
  Charges charges{Charge{accounts_.resident, bytes}, {}};
  const bool may_overflow = accounts_.may_overflow && *accounts_.may_overflow;
  if (bytes != 0 && accounts_.margin && (may_overflow || !accounts_.margin->is_zero())) {
    charges.margin =
        accounts_.margin->claim(device_, bytes, may_overflow ? overflow_headroom(device_) : 0);
  } else if (bytes > 1_GiB) {
    check_device_has(device_, bytes);
  }
  return charges;
}

VMM_INLINE std::shared_ptr<ChunkMemory> RegionImpl::create(std::size_t bytes,
                                                           Charges& charges) const {
  const Charge until_created = charges.margin.split(bytes);
  Charge resident = charges.resident.split(bytes);
  return std::make_shared<ChunkMemory>(std::move(resident),
                                       RawAllocation{device_, bytes, properties_});
}

/// Memory for each of `chunks`, in order.
VMM_INLINE std::vector<std::shared_ptr<ChunkMemory>> RegionImpl::create(
    std::span<const Range> chunks, Target target) const {
  std::vector<std::shared_ptr<ChunkMemory>> created;
  created.reserve(chunks.size());
  if (target == Target::device) {
    std::size_t bytes = 0;
    for (const Range chunk : chunks) bytes += chunk.size();
    Charges charges = charge(bytes);
    for (const Range chunk : chunks) created.push_back(create(chunk.size(), charges));
  } else if (target == Target::device_or_host) {
    try {
      for (const Range chunk : chunks) created.push_back(create_on_device(chunk.size()));
    } catch (const OutOfMemory& error) {
      if (!is_device_shortage(error)) throw;
    }
  }
  if (created.size() == chunks.size()) return created;

  std::vector<HostChunkPool::Request> rest;
  for (const Range chunk : chunks.subspan(created.size())) {
    rest.push_back({chunk.size(), properties_.shareable});
  }
  for (HostChunk& chunk : accounts_.host_chunks->take(rest)) {
    created.push_back(adopt(std::move(chunk)));
  }
  return created;
}

VMM_INLINE std::shared_ptr<ChunkMemory> RegionImpl::set_memory(
    Slot& slot, std::shared_ptr<ChunkMemory> memory) noexcept {
  const std::lock_guard publish{query_mutex_};
  return std::exchange(slot.memory, std::move(memory));  // So the mutex is not held to release it.
}

/// On failure the slot may be left mapped, for the caller to undo.
VMM_INLINE void RegionImpl::map(std::size_t offset, Slot& slot) {
  slot.mapping = reservation_.map(offset, slot.memory->allocation(), Access::none);
  access_.apply(slot.mapping, AccessList{device_, Access::none});
}

VMM_INLINE void RegionImpl::unmap_locked(Range range) {
  try {
    for_each_slot(slots_, range, [](Range, Slot& slot) { slot.unmap(); });
  } catch (...) {
    undo_unmap(range);
    throw;
  }
}

VMM_INLINE void RegionImpl::undo_unmap(Range range) noexcept {
  for_each_slot(slots_, range, [&](Range chunk, Slot& slot) {
    if (slot.mapping || !slot.memory) return;
    if (!device_.quietly([&] { map(chunk.begin, slot); })) {
      device_.quietly([&] { slot.unmap(); });
      set_needs_remap(slot, true);
    }
  });
}

VMM_INLINE void RegionImpl::set_needs_remap(Slot& slot, bool needs_remap) noexcept {
  const std::lock_guard publish{query_mutex_};
  slot.needs_remap = needs_remap;
  has_needed_remap_ |= needs_remap;
}

/// New, unmapped slots for the memory of `range`, numbered from `offset`.
VMM_INLINE RegionImpl::Slots RegionImpl::share(Range range, std::size_t offset) const {
  const std::lock_guard lock{change_mutex_};
  Slots shared;
  std::size_t bytes = 0;
  for_each_slot(slots_, range, [&](Range chunk, const Slot& slot) {
    if (slot.memory) bytes += chunk.size();
    shared[chunk.begin - range.begin + offset] = Slot{slot.identity, slot.memory, {}};
  });
  if (bytes != range.size()) {
    fail(Cause::invalid_argument, "alias: the source is not committed throughout the range");
  }
  return shared;
}

}  // namespace vmm::detail
