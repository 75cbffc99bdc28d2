#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shim/model/buffer.hpp"
#include "shim/model/chunk.hpp"
#include "shim/overflow/placement.hpp"

namespace vmm::run {

/// The program's handles of device memory, and their mappings. Memory lasts while it is held or
/// mapped. The calls that take a handle are for one that it `has`. It is thread-safe.
class Handles {
 public:
  explicit Handles(Chunks& chunks) noexcept : chunks_(chunks) {}

  /// Whether the model gave it out in place of one of the driver's, now or in the past.
  [[nodiscard]] static bool is_substitute(Handle handle) noexcept {
    return handle >> mark_shift == mark;
  }

  /// Also after the last release, for as long as the driver would take it for a live one.
  [[nodiscard]] bool has(Handle handle) const {
    const std::lock_guard lock{chunks_.mutex};
    return is_substitute(handle) || held_.contains(handle) || find_mapped(handle) != nullptr;
  }

  /// The program gets the driver's own handle for memory that stays.
  Handle create(Device& device, std::size_t size, const CUmemAllocationProp& properties,
                Chunk::Sleep sleep) {
    const auto memory = std::make_shared<Memory>(Memory{&device, size, properties});
    const std::size_t step = sleep == Chunk::Sleep::goes ? part_size_of(*memory) : size;
    const std::size_t on_device = step < size ? check_room_for(device, size) : size;
    try {
      for (std::size_t offset = 0; offset < size; offset += step) {
        memory->chunks.push_back(std::make_unique<Chunk>(
            chunks_, device, std::min(step, size - offset), properties, sleep, size));
      }
    } catch (const Shortage&) {
      throw Shortage{device.ordinal(), on_device};
    }
    memory->handle = sleep == Chunk::Sleep::stays ? memory->chunks.front()->share()
                                                  : (mark << mark_shift) | memory->id;
    const std::lock_guard lock{chunks_.mutex};
    held_.emplace(memory->handle, memory);
    return memory->handle;
  }

  /// Nothing if the address is in none of its mappings.
  std::optional<Handle> retain(CUdeviceptr address) {
    const std::lock_guard lock{chunks_.mutex};
    const Mapping* mapping = find_around(mappings_, address);
    if (mapping == nullptr) return std::nullopt;
    return held_.emplace(mapping->memory->handle, mapping->memory)->first;
  }

  void release(Handle handle) {
    const std::lock_guard lock{chunks_.mutex};
    held_.erase(find_held(handle));
  }

  /// The driver answers this after the last release too, while the memory is mapped.
  [[nodiscard]] CUmemAllocationProp properties(Handle handle) const {
    const std::lock_guard lock{chunks_.mutex};
    const Memory* mapped = held_.contains(handle) ? nullptr : find_mapped(handle);
    return (mapped != nullptr ? *mapped : *memory_of(handle)).properties;
  }

  void map(Range range, std::size_t offset, Handle handle) {
    const std::lock_guard lock{chunks_.mutex};
    const std::shared_ptr<Memory> memory = memory_of(handle);
    if (memory->chunks.empty()) join_parts(*memory);  // The last attempt found no room.
    if (memory->chunks.size() == 1) {
      memory->chunks.front()->map(range, offset);
    } else if (range.size != memory->size || offset != 0) {
      throw Failure{CUDA_ERROR_NOT_SUPPORTED, "only whole handles can be mapped"};
    } else {
      map_parts(*memory, range.start);
    }
    memory->has_been_mapped = true;
    mappings_.emplace(range.start, Mapping{range, memory});
  }

  /// It works during a sleep too, when the driver does not have the mappings.
  void unmap(Range range) {
    const std::lock_guard lock{chunks_.mutex};
    for (const CUdeviceptr border : {range.start, range.end()}) {
      const Mapping* cut = find_around(mappings_, border);
      if (cut != nullptr && cut->range.start != border)
        throw Failure{CUDA_ERROR_INVALID_VALUE, "only whole mappings can be unmapped"};
    }
    check(REAL(cuMemUnmap)(range.start, range.size), "cuMemUnmap");
    while (const Mapping* gone = find_overlap(mappings_, range)) {
      const CUdeviceptr start = gone->range.start;
      forget_parts(*gone->memory, start);
      mappings_.erase(start);
    }
  }

  [[nodiscard]] bool has_mapping_in(Range range) const {
    const std::lock_guard lock{chunks_.mutex};
    return find_overlap(mappings_, range) != nullptr;
  }

  [[nodiscard]] std::optional<Buffer> find(CUdeviceptr address) const {
    const std::lock_guard lock{chunks_.mutex};
    const Mapping* mapping = find_around(mappings_, address);
    if (mapping == nullptr || !is_substitute(mapping->memory->handle)) return std::nullopt;
    const Memory& memory = *mapping->memory;
    return Buffer{.kind = Buffer::Kind::mapped,
                  .range = mapping->range,
                  .id = mapping->id,
                  .device = memory.device->ordinal(),
                  .block = mapping->range,
                  .block_id = memory.id,
                  .handle_types = memory.properties.requestedHandleTypes,
                  .is_rdma_capable = memory.properties.allocFlags.gpuDirectRDMACapable != 0};
  }

  /// Keeps the memory resident from now on, and returns the driver's handle for it. It can throw
  /// `IsOffloaded`.
  Handle share(Handle handle) {
    const std::lock_guard lock{chunks_.mutex};
    Memory& memory = *memory_of(handle);
    if (memory.chunks.size() != 1) join_parts(memory);
    chunks_.movable.require_on_device({memory.chunks.front()->range_in_arena()});
    return memory.chunks.front()->share();
  }

  /// Keeps all that is mapped there resident.
  void share(Range range) {
    const std::lock_guard lock{chunks_.mutex};
    for (const auto& [start, mapping] : mappings_) {
      if (mapping.range.overlaps(range)) share_parts(*mapping.memory);
    }
  }

  void share_all_that_is_rdma_capable() {
    const std::lock_guard lock{chunks_.mutex};
    for (const auto& [start, mapping] : mappings_) {
      if (mapping.memory->properties.allocFlags.gpuDirectRDMACapable != 0)
        share_parts(*mapping.memory);
    }
  }

 private:
  /// No address has these upper bits, so no handle of the driver's has.
  static constexpr Handle mark = 0x766d;
  static constexpr unsigned mark_shift = 48;
  /// A sleep gives back whole chunks. A framework that takes most of a GPU in one handle must be
  /// able to give a part of it.
  static constexpr std::size_t most_in_one_chunk = std::size_t{8} << 30U;
  static constexpr std::size_t part_size = std::size_t{256} << 20U;

  struct Memory {
    Device* device;
    std::size_t size;
    CUmemAllocationProp properties;
    std::uint64_t id = new_id();
    Handle handle = 0;
    std::vector<std::unique_ptr<Chunk>> chunks = {};
    bool has_been_mapped = false;
  };

  struct Mapping {
    Range range;
    std::shared_ptr<Memory> memory;
    std::uint64_t id = new_id();
  };

  using Held = std::multimap<Handle, std::shared_ptr<Memory>>;

  [[nodiscard]] Held::const_iterator find_held(Handle handle) const {
    const auto found = held_.find(handle);
    if (found == held_.end()) throw Failure{CUDA_ERROR_INVALID_VALUE, "the handle was released"};
    return found;
  }

  [[nodiscard]] const std::shared_ptr<Memory>& memory_of(Handle handle) const {
    return find_held(handle)->second;
  }

  [[nodiscard]] const Memory* find_mapped(Handle handle) const {
    const auto found = std::ranges::find_if(
        mappings_, [&](const auto& entry) { return entry.second.memory->handle == handle; });
    return found != mappings_.end() ? found->second.memory.get() : nullptr;
  }

  /// All of it, if it is one chunk. With an overflow smaller handles are split too, unless the
  /// program may export them.
  static std::size_t part_size_of(const Memory& memory) {
    if (memory.device->overflow().bytes() == 0)
      return memory.size > most_in_one_chunk ? part_size : memory.size;
    const std::size_t step = movable_chunk_size(*memory.device);
    const bool is_exportable = memory.properties.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
    return memory.size > (is_exportable ? most_in_one_chunk : 8 * step) ? step : memory.size;
  }

  static void map_parts(const Memory& memory, CUdeviceptr start) {
    std::size_t mapped = 0;
    try {
      for (const auto& chunk : memory.chunks) {
        chunk->map({start + mapped, chunk->size()});
        mapped += chunk->size();
      }
    } catch (...) {
      if (mapped != 0) REAL(cuMemUnmap)(start, mapped);
      const std::size_t step = memory.chunks.front()->size();
      for (std::size_t i = 0; i * step < mapped; ++i)
        memory.chunks[i]->forget_mapping(start + i * step);
      throw;
    }
  }

  static void forget_parts(const Memory& memory, CUdeviceptr address) {
    for (const auto& chunk : memory.chunks) {
      chunk->forget_mapping(address);
      address += chunk->size();
    }
  }

  static void share_parts(const Memory& memory) {
    for (const auto& chunk : memory.chunks) chunk->share();
  }

  /// Memory that has never been mapped has no contents, so it can be made anew.
  void join_parts(Memory& memory) {
    if (memory.has_been_mapped) {
      warn("a handle of " + format_size(memory.size) + " must be shared before it is mapped");
      throw Failure{CUDA_ERROR_NOT_SUPPORTED, "the handle has several parts"};
    }
    memory.chunks.clear();
    memory.chunks.push_back(std::make_unique<Chunk>(
        chunks_, *memory.device, memory.size, memory.properties, Chunk::Sleep::stays, memory.size));
  }

  Chunks& chunks_;
  Held held_;  // Once for each reference.
  std::map<CUdeviceptr, Mapping> mappings_;
};

}  // namespace vmm::run
