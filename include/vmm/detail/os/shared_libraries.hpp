#pragma once

// A static variable in a header exists once for each shared library that hides its symbols, and the
// linker cannot join those copies. These functions let such libraries share an object all the same.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/os/file_descriptor.hpp"
#include "vmm/detail/os/system_memory.hpp"
#include "vmm/error.hpp"

namespace vmm::detail {

/// Makes `dlclose` leave in place the shared library, if any, that has `address` in it.
inline void keep_loaded(const void* address) noexcept {
  Dl_info library{};
  if (::dladdr(address, &library) == 0) return;
  if (::dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE) == nullptr) {
    ::dlerror();  // NOLINT(concurrency-mt-unsafe): it clears this thread's message.
  }
}

inline std::string read_to_end(const FileDescriptor& file, const char* operation) {
  std::string text;
  std::array<char, 4096> block{};
  while (true) {
    const ssize_t size = ::read(file.get(), block.data(), block.size());
    if (size == 0) return text;
    if (size > 0) {
      text.append(block.data(), static_cast<std::size_t>(size));
    } else if (const int code = errno; code != EINTR) {
      fail_system(code, operation);
    }
  }
}

/// The one pointer of this name in the process. It starts as null, and is never destroyed. A forked
/// child inherits it. Where there is no /proc, each call gives a new one.
///
/// The first caller maps an empty memory file whose name has the pointer's address in it. Later
/// callers find that name in /proc/self/maps.
inline std::atomic<void*>& process_wide_pointer(const std::string& name) {
  auto fresh = std::make_unique<std::atomic<void*>>(nullptr);
  const int fd = ::open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (fd < 0 && (errno == ENOENT || errno == EACCES)) return *fresh.release();
  const FileDescriptor maps{fd, "open /proc/self/maps"};

  // The lock is on the file, so it keeps out the threads that run another library's copy of this.
  while (::flock(fd, LOCK_EX) != 0 && errno == EINTR) {
  }
  const FileUnlock unlock{fd};

  const std::string text = read_to_end(maps, "read /proc/self/maps");
  const std::string key = "/memfd:" + name + "@";
  for (std::size_t at = text.find(key); at != std::string::npos; at = text.find(key, at + 1)) {
    const std::string_view line = std::string_view{text}.substr(text.rfind('\n', at) + 1);
    // Imported memory has a name that another process chose, but is never mapped privately.
    if (!field_of(line, " ").starts_with("---p")) continue;
    if (const auto address = number_in(field_of(line, key))) {
      return *reinterpret_cast<std::atomic<void*>*>(*address);
    }
  }

  fresh->store(nullptr);  // Orders its construction before other threads' loads.
  const std::string file_name = name + "@" + std::to_string(address_of(fresh.get()));
  const FileDescriptor file{::memfd_create(file_name.c_str(), MFD_CLOEXEC), "memfd_create"};
  if (::mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, file.get(), 0) == MAP_FAILED) {
    const int code = errno;
    fail_system(code, "mmap", system_page_size(), Resource::address_space);
  }
  return *fresh.release();
}

}  // namespace vmm::detail
