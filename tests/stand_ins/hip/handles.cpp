// Physical memory: creating, releasing and sharing it.

#include "stand_ins/hip/handles.hpp"

#include <array>
#include <climits>
#include <cstdint>
#include <map>
#include <utility>

#include "vmm/detail/backend/hip_access.hpp"

namespace vmm::stand_in {
namespace {

detail::FileDescriptor make_sparse_file(off_t size) {
  detail::FileDescriptor file{::memfd_create("hip", MFD_CLOEXEC), "memfd_create"};
  require(::ftruncate(file.get(), size) == 0, hipErrorOutOfMemory);
  return file;
}

struct HandleTable {
  detail::FileDescriptor common_file = make_sparse_file(off_t{1} << 60U);
  off_t common_end = 0;
  std::map<hipMemGenericAllocationHandle_t, std::shared_ptr<Physical>> live;
  /// Handles are numbers that are never used again, so a stale one is always noticed.
  std::uintptr_t last = 0;

  hipMemGenericAllocationHandle_t add(std::shared_ptr<Physical> memory) {
    if (profile().holds_descriptor_per_handle && memory->own_file.get() < 0) {
      memory->ballast = {::open("/", O_PATH | O_CLOEXEC), "open"};
    }
    const auto handle = reinterpret_cast<hipMemGenericAllocationHandle_t>(++last);
    live.emplace(handle, std::move(memory));
    return handle;
  }
};

bool is_on_host(const hipMemAllocationProp& properties) {
  return profile().has_host_location &&
         properties.location.type == detail::hip_host_location().type;
}

void check_properties(const hipMemAllocationProp* properties) {
  require(properties != nullptr && properties->type == hipMemAllocationTypePinned);
  if (is_on_host(*properties)) return;
  require(properties->location.type == hipMemLocationTypeDevice);
  require(is_device(properties->location.id),
          profile().creates_on_current_device ? hipErrorInvalidDevice : hipErrorInvalidValue);
}

/// New memory may hold anything. Spoiling its start shows who counts on zeros, and keeps it sparse.
void spoil(const detail::HostMemory::Handle& pages) {
  std::array<unsigned char, small_page> junk{};
  junk.fill(0xa5);
  require(::pwrite(pages.fd, junk.data(), junk.size(), pages.offset) > 0, hipErrorOutOfMemory);
}

int descriptor_in(void* argument) {
  const std::uintptr_t bits = detail::address_of(argument);
  if (profile().imports_by_value) {
    if (bits > INT_MAX) crash("this version takes the descriptor, and was given a pointer");
    return static_cast<int>(bits);
  }
  if (bits < 1U << 20U) crash("this version takes a pointer, and was given the descriptor");
  return *static_cast<const int*>(argument);
}

}  // namespace

Physical::~Physical() {
  if (own_file.get() >= 0) return;
  ::fallocate(pages.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, pages.offset, pages.size);
}

std::shared_ptr<Physical> physical_of(hipMemGenericAllocationHandle_t handle) {
  require(handle != nullptr);
  const auto found = immortal<HandleTable>().live.find(handle);
  if (found == immortal<HandleTable>().live.end()) crash("the handle was released");
  return found->second;
}

extern "C" {

hipError_t hipMemGetAllocationGranularity(std::size_t* size, const hipMemAllocationProp* properties,
                                          hipMemAllocationGranularity_flags option) {
  return serve(__func__, [&](RuntimeLock&) {
    require(size != nullptr);
    check_properties(properties);
    const bool recommended = option == hipMemAllocationGranularityRecommended;
    *size = recommended && profile().recommends_large_pages ? 2_MiB : small_page;
  });
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, std::size_t size,
                        const hipMemAllocationProp* properties, unsigned long long flags) {
  return serve(__func__, [&](RuntimeLock&) {
    require(handle != nullptr && size != 0 && size % (small_page / 2) == 0 && flags == 0);
    check_properties(properties);
    const hipMemAllocationHandleType type = properties->requestedHandleType;
    require(type == hipMemHandleTypeNone || type == hipMemHandleTypePosixFileDescriptor,
            hipErrorNotSupported);
    require(size % small_page == 0, hipErrorOutOfMemory);

    auto& table = immortal<HandleTable>();
    auto memory = std::make_shared<Physical>();
    memory->device =
        profile().creates_on_current_device ? this_thread().device : properties->location.id;
    memory->export_type = type;
    memory->is_on_host = is_on_host(*properties);
    if (!memory->is_on_host) memory->charge = std::make_shared<DeviceCharge>(memory->device, size);
    const auto length = static_cast<off_t>(size);
    if (type == hipMemHandleTypeNone) {
      memory->pages = {table.common_file.get(), table.common_end, length};
      table.common_end += length;
    } else {
      memory->own_file = make_sparse_file(length);
      memory->pages = {memory->own_file.get(), 0, length};
    }
    spoil(memory->pages);
    *handle = table.add(std::move(memory));
  });
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) {
  return serve(__func__, [&](RuntimeLock&) {
    physical_of(handle);
    immortal<HandleTable>().live.erase(handle);
  });
}

hipError_t hipMemExportToShareableHandle(void* result, hipMemGenericAllocationHandle_t handle,
                                         hipMemAllocationHandleType type,
                                         unsigned long long flags) {
  return serve(__func__, [&](RuntimeLock&) {
    const auto memory = physical_of(handle);
    require(result != nullptr && flags == 0 && type == hipMemHandleTypePosixFileDescriptor &&
            type == memory->export_type);
    const int fd = ::fcntl(memory->pages.fd, F_DUPFD, 0);  // Not promised to be close-on-exec.
    require(fd >= 0);
    *static_cast<int*>(result) = fd;
  });
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t* handle, void* argument,
                                           hipMemAllocationHandleType type) {
  return serve(__func__, [&](RuntimeLock&) {
    require(handle != nullptr && argument != nullptr &&
            type == hipMemHandleTypePosixFileDescriptor);
    const int fd = descriptor_in(argument);
    struct stat status{};
    const bool is_memory_file = ::fcntl(fd, F_GET_SEALS) >= 0;
    require(is_memory_file && ::fstat(fd, &status) == 0 && status.st_size != 0);
    auto memory = std::make_shared<Physical>();
    memory->device = this_thread().device;
    memory->own_file = {detail::HostMemory::duplicate(fd), "import"};
    memory->pages = {memory->own_file.get(), 0, status.st_size};
    *handle = immortal<HandleTable>().add(std::move(memory));
  });
}

}  // extern "C"
}  // namespace vmm::stand_in
