#pragma once

// The program's own virtual memory management. Behind each of its handles is a buffer of the arena,
// whose physical memory is mapped a second time where the program asks. A sleep takes those second
// mappings away, and a wake makes them anew.

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "shim/model/allocations.hpp"

namespace vmm::run {

using Handle = CUmemGenericAllocationHandle;

/// The driver's handle for the mapping at an address.
class RetainedHandle {
 public:
  RetainedHandle(int device, CUdeviceptr address) : context_(device) {
    check(REAL(cuMemGetAddressRange)(nullptr, &size_, address), "cuMemGetAddressRange");
    check(REAL(cuMemRetainAllocationHandle)(&handle_, pointer_to(address)),
          "cuMemRetainAllocationHandle");
  }
  RetainedHandle(const RetainedHandle&) = delete;
  RetainedHandle& operator=(const RetainedHandle&) = delete;
  ~RetainedHandle() { REAL(cuMemRelease)(handle_); }

  [[nodiscard]] Handle get() const noexcept { return handle_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  PrimaryContextScope context_;
  Handle handle_ = 0;
  std::size_t size_ = 0;
};

/// It is thread-safe.
class Handles {
 public:
  /// What one of the program's handles stands for. It lasts while it is held or mapped.
  struct Memory {
    Memory(Allocations& owner, CUdeviceptr data, std::size_t bytes,
           const CUmemAllocationProp& asked)
        : allocations(owner), buffer(data), size(bytes), properties(asked) {}
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;
    ~Memory() {
      try {
        allocations.free_when_possible(buffer);
      } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): as when the process is exiting.
      }
    }

    [[nodiscard]] int device() const noexcept { return properties.location.id; }

    Allocations& allocations;
    CUdeviceptr buffer;
    std::size_t size;
    CUmemAllocationProp properties;
  };

  struct Mapping {
    CUdeviceptr address;
    std::shared_ptr<Memory> memory;
    std::map<std::pair<int, int>, CUmemAccessDesc> access = {};  ///< By location.
    bool is_in_place = true;
  };

  explicit Handles(Allocations& allocations) noexcept : allocations_(allocations) {}

  /// The device's arena must be open.
  Handle create(Device& device, std::size_t size, const CUmemAllocationProp& properties) {
    const CUdeviceptr buffer = allocations_.allocate_pages(device, size);
    return retain(std::make_shared<Memory>(allocations_, buffer, size, properties));
  }

  /// The driver's handles are addresses in the heap too, so the two kinds never meet.
  Handle retain(std::shared_ptr<Memory> memory) {
    const auto handle = reinterpret_cast<Handle>(memory.get());
    const std::lock_guard lock{mutex_};
    held_.emplace(handle, std::move(memory));
    return handle;
  }

  /// False if it is a handle of the driver's.
  bool release(Handle handle) {
    decltype(held_)::node_type last;  // Freeing waits for the device, so it follows the unlocking.
    const std::lock_guard lock{mutex_};
    last = held_.extract(handle);
    return !last.empty();
  }

  /// Null if it is a handle of the driver's.
  [[nodiscard]] std::shared_ptr<Memory> find(Handle handle) const {
    const std::lock_guard lock{mutex_};
    const auto found = held_.find(handle);
    return found != held_.end() ? found->second : nullptr;
  }

  [[nodiscard]] std::optional<Mapping> find_mapping(CUdeviceptr address) const {
    const std::lock_guard lock{mutex_};
    const auto after = mappings_.upper_bound(address);
    if (after == mappings_.begin()) return std::nullopt;
    const Mapping& found = std::prev(after)->second;
    return address - found.address < found.memory->size ? std::optional{found} : std::nullopt;
  }

  void map(CUdeviceptr address, std::shared_ptr<Memory> memory) {
    Mapping mapping{address, std::move(memory)};
    const std::lock_guard lock{mutex_};
    put_in_place(mapping);
    mappings_.emplace(address, std::move(mapping));
  }

  /// After the driver has done it.
  void note_access(CUdeviceptr address, std::size_t size, std::span<const CUmemAccessDesc> rights) {
    const std::lock_guard lock{mutex_};
    const auto end = mappings_.lower_bound(address + size);
    for (auto next = mappings_.lower_bound(address); next != end; ++next) {
      for (const CUmemAccessDesc& right : rights) {
        next->second.access[{right.location.type, right.location.id}] = right;
      }
    }
  }

  /// It works during a sleep too.
  void unmap(CUdeviceptr address, std::size_t size) {
    decltype(mappings_) gone;  // As in `release`.
    const std::lock_guard lock{mutex_};
    check(REAL(cuMemUnmap)(address, size), "cuMemUnmap");
    for (auto next = mappings_.lower_bound(address);
         next != mappings_.end() && next->first - address < size;) {
      gone.insert(mappings_.extract(next++));
    }
  }

  /// For a sleep, once the device is idle. Memory goes only when its last mapping has gone.
  void take_away(const Device& device) {
    const std::lock_guard lock{mutex_};
    for (auto& [address, mapping] : mappings_) {
      const std::optional<Allocation> buffer = allocations_.find_in_arena(mapping.memory->buffer);
      const bool sleeps =
          buffer && buffer->device == &device && buffer->place == Allocation::Place::pausable;
      if (!sleeps || !mapping.is_in_place) continue;
      check(REAL(cuMemUnmap)(address, mapping.memory->size), "cuMemUnmap");
      mapping.is_in_place = false;
    }
  }

  /// After every arena has been resumed. After a failure it can be tried again.
  void put_back() {
    const std::lock_guard lock{mutex_};
    for (auto& [address, mapping] : mappings_) {
      if (!mapping.is_in_place) put_in_place(mapping);
    }
  }

 private:
  /// A large buffer has several handles.
  static void put_in_place(Mapping& mapping) {
    std::size_t mapped = 0;
    bool is_whole = false;
    const AtEnd undo{[&] {
      if (!is_whole && mapped != 0) REAL(cuMemUnmap)(mapping.address, mapped);
    }};
    try {
      while (mapped < mapping.memory->size) {
        const RetainedHandle chunk{mapping.memory->device(), mapping.memory->buffer + mapped};
        check(REAL(cuMemMap)(mapping.address + mapped, chunk.size(), 0, chunk.get(), 0),
              "cuMemMap");
        mapped += chunk.size();
      }
      for (const auto& [location, right] : mapping.access) {
        check(REAL(cuMemSetAccess)(mapping.address, mapped, &right, 1), "cuMemSetAccess");
      }
    } catch (const Failure& failure) {
      if (failure.code != CUDA_ERROR_OUT_OF_MEMORY) throw;
      throw Shortage{mapping.memory->device(), 0};  // For the driver's page tables.
    }
    is_whole = true;
    mapping.is_in_place = true;
  }

  Allocations& allocations_;
  mutable std::mutex mutex_;
  std::multimap<Handle, std::shared_ptr<Memory>> held_;  // Once for each reference.
  std::map<CUdeviceptr, Mapping> mappings_;
};

}  // namespace vmm::run
