#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <utility>

#include "stand_ins/cuda/driver/call.hpp"
#include "vmm/detail/backend/host_memory.hpp"
#include "vmm/detail/os/file_descriptor.hpp"

namespace vmm::cuda_stand_in {

inline constexpr std::size_t granularity = detail::HostMemory::granularity;

/// New pages of a sparse memory file, which cost the host nothing until they are touched.
detail::HostMemory::Handle set_pages_aside(std::size_t size);

/// Refuses every type of shareable handle but the file descriptor.
void require_descriptor_type(CUmemAllocationHandleType type);

/// Memory of a device, or `on_host`. Make and destroy it under the driver's lock.
class PhysicalMemory {
 public:
  /// What it takes of the device's capacity. It is refused if there is not that much.
  enum class Cost { its_size, nothing };

  /// It costs its size.
  PhysicalMemory(int device, std::size_t size, MemoryProperties properties);
  /// Memory in pages that were set aside.
  PhysicalMemory(int device, detail::HostMemory::Handle pages, Cost cost);
  /// Memory that another owner created, and whose capacity it counts against.
  PhysicalMemory(int device, detail::FileDescriptor file, off_t offset, off_t size,
                 MemoryProperties properties = {});
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  virtual ~PhysicalMemory();

  /// The memory that `fd` is a descriptor of. It cannot be exported again.
  static std::shared_ptr<PhysicalMemory> import(int fd);

  /// Whether memory exists that a checkpoint cannot restore: another owner's, or that of a handle
  /// or a pool on the host.
  [[nodiscard]] static bool is_any_unrestorable() { return unrestorable != 0; }
  void mark_unrestorable() { unrestorable += std::exchange(is_unrestorable_, true) ? 0 : 1; }

  [[nodiscard]] unsigned long long id() const { return id_; }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(pages_.size); }
  [[nodiscard]] MemoryProperties properties() const { return properties_; }
  [[nodiscard]] detail::HostMemory::Handle pages() const { return pages_; }

  unsigned char compression = CU_MEM_ALLOCATION_COMP_NONE;  ///< Only to be reported.

 private:
  static inline std::size_t unrestorable = 0;

  void take_capacity();

  unsigned long long id_ = next_id();
  int device_;
  MemoryProperties properties_;
  std::size_t counted_ = 0;
  bool is_unrestorable_ = false;
  detail::FileDescriptor own_file_;
  detail::HostMemory::Handle pages_;
};

}  // namespace vmm::cuda_stand_in
