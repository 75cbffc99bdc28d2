#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <shared_mutex>

#include "stand_ins/cuda/driver/call.hpp"
#include "stand_ins/cuda/driver/physical_memory.hpp"
#include "stand_ins/cuda/driver/settings.hpp"
#include "vmm/detail/backend/host_memory.hpp"

namespace vmm::cuda_stand_in {

inline std::byte* pointer_to(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address); }

/// The entry of a table by address whose `size` bytes hold `address`, or the table's end.
template <class Table>
auto find_containing(Table& table, CUdeviceptr address) {
  auto found = table.upper_bound(address);
  if (found == table.begin()) return table.end();
  --found;
  return address - found->first < found->second.size ? found : table.end();
}

/// Whether any entry of such a table lies in a range.
template <class Table>
bool overlaps(const Table& table, CUdeviceptr address, std::size_t size) {
  return find_containing(table, address) != table.end() ||
         table.lower_bound(address) != table.lower_bound(address + size);
}

inline Access access_from(CUmemAccess_flags flags) {
  if (flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return Access::read_write;
  if (flags == CU_MEM_ACCESS_FLAGS_PROT_READ) return Access::read;
  require(flags == CU_MEM_ACCESS_FLAGS_PROT_NONE);
  return Access::none;
}

inline CUmemAccess_flags flags_from(Access access) {
  if (access == Access::read_write) return CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return access == Access::read ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

struct AddressRange {
  CUdeviceptr start = 0;
  std::size_t size = 0;
};

/// Who reserved a range. The program cannot change the mappings in one of the driver's.
enum class Owner { program, driver };

/// The device addresses of all devices. They lie in one range that is never given back, so a
/// stale address cannot come to mean host memory. All but `access` need the driver's lock.
class AddressSpace {
 public:
  struct Mapping {
    std::size_t size = 0;
    std::shared_ptr<PhysicalMemory> memory;
    CUmemGenericAllocationHandle handle = 0;  ///< 0 for a mapping that the driver made.
    unsigned long long id = next_id();
    std::array<Access, max_devices + 1> access{};  ///< The host's comes first.

    [[nodiscard]] Access access_of(int device) const { return access.at(index_of(device)); }
  };

  using Mappings = std::map<CUdeviceptr, Mapping>;

  struct Use {
    CUdeviceptr address;
    std::size_t size;
    Access access;
  };

  CUdeviceptr reserve(std::size_t size, std::size_t alignment, CUdeviceptr hint, Owner owner);
  void unreserve(CUdeviceptr address, std::size_t size);
  void map(CUdeviceptr address, std::shared_ptr<PhysicalMemory> memory,
           CUmemGenericAllocationHandle handle);
  /// Also gives the memory's own device access.
  void map_for_driver(CUdeviceptr address, const std::shared_ptr<PhysicalMemory>& memory);
  /// The range must begin and end with a mapping, and may have gaps.
  void set_access(CUdeviceptr address, std::size_t size, int device, Access access);
  void unmap(CUdeviceptr address, std::size_t size);

  [[nodiscard]] bool contains(CUdeviceptr address) const { return address - begin_ < extent; }

  /// Whether a reservation, or anything else in the process, has any of these addresses.
  [[nodiscard]] bool is_taken(CUdeviceptr address, std::size_t size) const;

  /// Null where nothing is mapped.
  [[nodiscard]] const Mappings::value_type* mapping_at(CUdeviceptr address) const;

  /// Null unless a mapping was made with the handle.
  [[nodiscard]] const PhysicalMemory* memory_mapped_with(CUmemGenericAllocationHandle handle) const;

  /// Empty where nothing is reserved.
  [[nodiscard]] AddressRange reservation_at(CUdeviceptr address) const;

  /// Refuses a range that the driver has reserved any part of.
  void require_no_driver_range(CUdeviceptr address, std::size_t size) const;

  /// Runs `work` while no mapping can change. Throws `Error` if a use is not allowed.
  void access(std::initializer_list<Use> uses, const std::function<void()>& work = [] {}) const;

 private:
  static constexpr std::size_t extent = std::size_t{32} << 40;

  struct Reserved {
    std::size_t size = 0;
    Owner owner = Owner::program;
  };

  static std::size_t index_of(int device) { return static_cast<std::size_t>(device) + 1; }

  [[nodiscard]] bool is_free(CUdeviceptr address, std::size_t size) const;
  [[nodiscard]] CUdeviceptr first_free(CUdeviceptr from, std::size_t size,
                                       std::size_t alignment) const;
  void require_no_partial_mapping(CUdeviceptr address, std::size_t size) const;

  detail::HostMemory pages_;
  CUdeviceptr begin_ = detail::address_of(pages_.reserve(extent, nullptr));
  CUdeviceptr next_ = begin_;
  std::map<CUdeviceptr, Reserved> reservations_;
  Mappings mappings_;
  mutable std::shared_mutex in_use_;
};

inline AddressSpace& address_space() { return immortal<AddressSpace>(); }

}  // namespace vmm::cuda_stand_in
