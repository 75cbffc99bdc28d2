#pragma once

#include <cstddef>

// This executable replaces `operator new` and some of libc, so that they can fail.

namespace vmm::test {

enum class Service { heap, thread, mmap, file };

/// Fails the `n`th use of a service from now, on whichever thread.
void fail_nth_use(Service service, std::size_t n);
/// Disarms it, and returns whether it had failed.
bool stop_failing();

/// Opens `path` in place of /proc/meminfo. Null ends that. `update` is called before each time.
void replace_meminfo(const char* path, void (*update)() = nullptr);

/// While this lives, `fallocate` is not supported for files with direct I/O, as on NFSv3. The C
/// library's `posix_fallocate` then fails with EINVAL.
class WithoutFallocate {
 public:
  WithoutFallocate();
  WithoutFallocate(const WithoutFallocate&) = delete;
  WithoutFallocate& operator=(const WithoutFallocate&) = delete;
  ~WithoutFallocate();

  [[nodiscard]] static std::size_t refusals();
};

}  // namespace vmm::test
