#pragma once

#include <cstddef>

#include "vmm/backend/host_memory.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::cuda_stand_in {

inline constexpr std::size_t granularity = detail::HostMemory::granularity;

/// Device memory: part of a sparse memory file, so it costs the host only the pages that are
/// touched. Make and destroy it under the driver's lock.
class PhysicalMemory {
 public:
  /// Counts against the device's capacity, and refuses if that is exhausted.
  PhysicalMemory(int device, std::size_t size, MemoryProperties properties);
  /// Memory that another owner created, and whose capacity it counts against.
  PhysicalMemory(int device, detail::FileDescriptor file, off_t offset, off_t size);
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  ~PhysicalMemory();

  /// Whether any memory of another owner exists.
  [[nodiscard]] static bool is_any_imported() { return imports != 0; }

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(pages_.size); }
  [[nodiscard]] MemoryProperties properties() const { return properties_; }
  [[nodiscard]] detail::HostMemory::Handle pages() const { return pages_; }

 private:
  static inline std::size_t imports = 0;

  int device_;
  MemoryProperties properties_;
  std::size_t counted_ = 0;
  detail::FileDescriptor own_file_;
  detail::HostMemory::Handle pages_;
};

}  // namespace vmm::cuda_stand_in
