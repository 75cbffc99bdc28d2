#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <mutex>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/backend/host_handle.hpp"
#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/detail/os/file_space.hpp"
#include "vmm/detail/os/host_memory_limits.hpp"
#include "vmm/detail/os/system_memory.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// The "device memory" of the `Host` backend: pages of memory files, mapped into reserved ranges.
class HostMemory {
 public:
  static constexpr std::size_t granularity = 2_MiB;

  using Handle = HostHandle;

  /// Shareable memory has a file of its own. The rest lies in one sparse file, so that the number
  /// of handles is not bound by the number of descriptors. Where `RLIMIT_FSIZE` stops that file
  /// from growing, the memory is anonymous.
  Handle create(std::size_t size, MemoryProperties properties) {
    const std::size_t available = excess(available_host_memory(), 64_MiB);
    const Resource memory =
        properties.location == Location::host ? Resource::host : Resource::device;
    if (size > available) throw OutOfMemory(memory, "create", size, available);
    const auto length = static_cast<off_t>(size);
    FileDescriptor own = properties.shareable ? make_file() : FileDescriptor{};
    const Handle handle = properties.shareable
                              ? Handle{own.get(), 0, length}
                              : Handle{pool_.get(), pool_end_.fetch_add(length), length};
    if (const int code = allocate_file_space(handle.fd, handle.offset, length); code != 0) {
      if (code == EFBIG && !properties.shareable) return create_anonymous(size, memory);
      fail_system(code == ENOSPC ? ENOMEM : code, "fallocate", size, memory);
    }
    static_cast<void>(own.release());
    return handle;
  }

  void release(Handle handle) const {
    if (handle.anonymous != nullptr) {
      return check(::munmap(handle.anonymous, static_cast<std::size_t>(handle.size)), "release");
    }
    check(handle.fd == pool_.get()
              ? ::fallocate(handle.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, handle.offset,
                            handle.size)
              : ::close(handle.fd),
          "release");
  }

  static int duplicate(int fd) {
    return FileDescriptor{::fcntl(fd, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"}.release();
  }

  static Handle adopt(int fd, std::size_t size) {
    struct stat status{};
    check(::fstat(fd, &status), "import");
    if (!S_ISREG(status.st_mode) || status.st_size != static_cast<off_t>(size)) {
      fail(Cause::invalid_argument, "import: the descriptor is not memory of " + format_size(size));
    }
    return {duplicate(fd), 0, status.st_size};
  }

  std::byte* reserve(std::size_t size, std::byte* hint) {
    void* got = hint == nullptr
                    ? MAP_FAILED
                    : ::mmap(hint, size, PROT_NONE, vacant | MAP_FIXED_NOREPLACE, -1, 0);
    std::byte* address = got != MAP_FAILED ? static_cast<std::byte*>(got)
                                           : map_aligned(size, granularity, PROT_NONE);
    try {
      const std::lock_guard lock{mutex_};
      reservations_[address_of(address)] = size;
    } catch (...) {
      ::munmap(address, size);
      throw;
    }
    return address;
  }

  void unreserve(std::byte* address, std::size_t size) {
    const std::lock_guard lock{mutex_};
    check(::munmap(address, size), "munmap");
    reservations_.erase(address_of(address));
  }

  void map(std::byte* address, std::size_t size, Handle handle) {
    const std::lock_guard lock{mutex_};
    const auto entry = mappings_.insert_or_assign(address_of(address), Mapped{size}).first;
    // With an old size of zero, `mremap` makes a second mapping of the same pages.
    const void* mapped =
        handle.anonymous != nullptr
            ? ::mremap(handle.anonymous, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, address)
            : ::mmap(address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle.fd, handle.offset);
    if (mapped == MAP_FAILED) {
      const int code = errno;
      mappings_.erase(entry);
      fail_system(code, "mmap", size, Resource::address_space);
    }
    ::madvise(address, size, MADV_DONTFORK);  // As on a GPU, a child cannot reach the memory.
  }

  void set_access(std::byte* address, std::size_t size, Access access) {
    const int protection = access == Access::read_write ? PROT_READ | PROT_WRITE
                           : access == Access::read     ? PROT_READ
                                                        : PROT_NONE;
    const std::lock_guard lock{mutex_};
    check(::mprotect(address, size, protection), "mprotect");
    mappings_.at(address_of(address)).access = access;
  }

  void unmap(std::byte* address, std::size_t size) {
    const std::lock_guard lock{mutex_};
    check(::mmap(address, size, PROT_NONE, vacant | MAP_FIXED, -1, 0) == MAP_FAILED ? -1 : 0,
          "unmap");
    mappings_.erase(address_of(address));
  }

  /// Refuses, as a GPU driver does, a copy or fill that would fault in a reserved range.
  void check_access(const void* pointer, std::size_t size, Access needed) const {
    const auto refuse = [&] {
      fail(Cause::invalid_argument, format_size(size) + " at " + format_address(pointer) +
                                        " is not mapped " +
                                        (needed == Access::read ? "readable" : "writable"));
    };
    const std::uintptr_t begin = address_of(pointer);
    if (pointer == nullptr || size > largest_size) refuse();
    const std::lock_guard lock{mutex_};
    const auto after = reservations_.upper_bound(begin);
    if (after == reservations_.begin()) return;
    if (begin - std::prev(after)->first >= std::prev(after)->second) return;  // Ordinary memory.
    for (std::uintptr_t at = begin; at < begin + size;) {
      auto found = mappings_.upper_bound(at);
      if (found == mappings_.begin()) refuse();
      const auto& [start, mapped] = *--found;
      if (at - start >= mapped.size || mapped.access < needed) refuse();
      at = start + mapped.size;
    }
  }

 private:
  static constexpr int vacant = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  struct Mapped {
    std::size_t size = 0;
    Access access = Access::none;
  };

  static FileDescriptor make_file() { return {::memfd_create("vmm", MFD_CLOEXEC), "memfd_create"}; }

  static Handle create_anonymous(std::size_t size, Resource memory) {
    void* pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (pages == MAP_FAILED || ::mprotect(pages, size, PROT_NONE) != 0) {
      const int code = errno;
      if (pages != MAP_FAILED) ::munmap(pages, size);
      fail_system(code, "mmap", size, memory);
    }
    ::madvise(pages, size, MADV_DONTNEED);  // Shared pages stay, and are not counted twice.
    ::madvise(pages, size, MADV_DONTFORK);
    return {.size = static_cast<off_t>(size), .anonymous = pages};
  }

  static void check(int result, const char* call) {
    if (result == 0) return;
    const int code = errno;
    fail_system(code, call, 0, Resource::address_space);
  }

  FileDescriptor pool_ = make_file();
  std::atomic<off_t> pool_end_{0};
  mutable std::mutex mutex_;
  std::map<std::uintptr_t, std::size_t> reservations_;
  std::map<std::uintptr_t, Mapped> mappings_;
};

}  // namespace vmm::detail
