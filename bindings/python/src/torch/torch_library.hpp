#pragma once

// The parts of PyTorch that vmm calls, declared here so that one build serves every version.

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace vmm::torch {

using Stream = void*;
using DeviceIndex = std::int8_t;
using PoolId = std::pair<unsigned long long, unsigned long long>;
/// Says whether a routing takes an allocation on this thread and stream.
using Filter = std::function<bool(Stream)>;

/// The layout of `c10::DataPtr`, which owns a block of the caching allocator.
struct DataPtr {
  void* data = nullptr;
  std::unique_ptr<void, void (*)(void*)> owner{nullptr, nullptr};
  std::int8_t device_type = 0;
  DeviceIndex device = 0;
};

/// The virtual functions of PyTorch's caching allocator that vmm wraps. Each takes the allocator.
struct AllocatorFunctions {
  DataPtr (*allocate)(void*, std::size_t);
  void* (*raw_alloc)(void*, std::size_t);
  void* (*raw_alloc_with_stream)(void*, std::size_t, Stream);
  void (*empty_cache)(void*, PoolId);
  void (*begin_routing)(void*, DeviceIndex, PoolId, Filter);
  void (*end_routing)(void*, DeviceIndex, PoolId);
};

/// Where the pools that vmm makes get their segments.
struct SegmentFunctions {
  void* (*allocate)(std::size_t size, int device, Stream);
  void (*free)(void* data, std::size_t size, int device, Stream);
};

/// The PyTorch that this process has loaded.
class TorchLibrary {
 public:
  /// `path` is that of `torch._C`. If a function is missing, or its signature is not the expected
  /// one, this throws and names it.
  TorchLibrary(const char* path, SegmentFunctions segments);

  /// From now on the allocator's callers reach `wrappers`, which call `original()`.
  void wrap_allocator(const AllocatorFunctions& wrappers) const;
  [[nodiscard]] const AllocatorFunctions& original() const noexcept { return original_; }
  [[nodiscard]] void* allocator() const noexcept { return allocator_; }

  void raw_delete(void* data) const { raw_delete_(allocator_, data); }

  /// Makes a pool on the segment functions, and takes a reference to it. Returns false, and takes
  /// none, if there is such a pool already.
  [[nodiscard]] bool create_pool(int device, PoolId id) const;
  /// Whether a graph, a `MemPool` or a routing still has a reference to one of them.
  [[nodiscard]] bool is_any_pool_in_use(int device, const std::vector<PoolId>& pools) const;
  /// With its last reference gone, `empty_cache` frees a pool's empty segments. It can never be
  /// allocated from again.
  void release_pool(int device, PoolId id) const {
    release_pool_(allocator_, static_cast<DeviceIndex>(device), id);
  }

  [[nodiscard]] int current_device() const;
  /// `cudaMalloc` as PyTorch calls it, so through a preloaded library. Null if it fails.
  [[nodiscard]] void* default_malloc(std::size_t size) const;
  /// The runtime's own.
  [[nodiscard]] void* plain_malloc(std::size_t size) const;
  void runtime_free(void* data) const { free_(data); }

  /// Throws if none of the names is there.
  [[nodiscard]] void* symbol(std::initializer_list<const char*> names) const;

 private:
  /// Empty if there is no such pool.
  [[nodiscard]] std::optional<int> use_count(int device, PoolId id) const;

  struct Slots {
    std::size_t allocate, raw_alloc, raw_alloc_with_stream, empty_cache, begin_routing, end_routing;
  };

  void* handle_;
  void* allocator_;
  std::size_t slot_count_;
  Slots slots_{};
  AllocatorFunctions original_{};
  void (*raw_delete_)(void*, void*);
  void (*release_pool_)(void*, DeviceIndex, PoolId);
  int (*pool_use_count_)(void*, DeviceIndex, PoolId);
  void* create_pool_;
  bool create_pool_takes_pointer_;
  std::shared_ptr<void> segment_allocator_;
  int (*get_device_)(int*);
  int (*default_malloc_)(void**, std::size_t);
  int (*plain_malloc_)(void**, std::size_t);
  int (*free_)(void*);
};

/// Whether `error` is a `c10::OutOfMemoryError`.
bool is_out_of_memory(const std::exception& error) noexcept;

/// Set once, before the allocator is wrapped, and never destroyed.
inline const TorchLibrary* library = nullptr;

}  // namespace vmm::torch
