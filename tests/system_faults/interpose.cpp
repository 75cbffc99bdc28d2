#include "system_faults/interpose.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <string_view>

namespace vmm::test {
namespace {

std::atomic<Service> doomed_service{Service::heap};
std::atomic<std::size_t> uses_left{0};
std::atomic<const char*> meminfo{nullptr};
std::atomic<void (*)()> update_meminfo{nullptr};
std::atomic<bool> has_fallocate{true};
std::atomic<std::size_t> fallocate_refusals{0};

bool refuses_fallocate(int fd) {
  if (has_fallocate || (::fcntl(fd, F_GETFL) & O_DIRECT) == 0) return false;
  ++fallocate_refusals;
  errno = EOPNOTSUPP;
  return true;
}

bool is_doomed(Service service, int code) {
  if (service != doomed_service) return false;
  std::size_t left = uses_left;
  while (left != 0 && !uses_left.compare_exchange_weak(left, left - 1)) {
  }
  if (left == 1) errno = code;
  return left == 1;
}

template <class Result, class... Args>
Result call_libc(const char* name, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(::dlsym(RTLD_NEXT, name))(args...);
}

}  // namespace

void fail_nth_use(Service service, std::size_t n) {
  doomed_service = service;
  uses_left = n;
}

bool stop_failing() { return uses_left.exchange(0) == 0; }

void replace_meminfo(const char* path, void (*update)()) {
  update_meminfo = update;
  meminfo = path;
}

WithoutFallocate::WithoutFallocate() { has_fallocate = false; }
WithoutFallocate::~WithoutFallocate() { has_fallocate = true; }
std::size_t WithoutFallocate::refusals() { return fallocate_refusals; }

// Each takes the symbol of a function of libc's, whose own declaration then cannot get in the way.
int start_or_fail(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                  void* argument) __asm__("pthread_create");
void* map_or_fail(void* hint, std::size_t size, int protection, int flags, int fd,
                  off_t offset) __asm__("mmap");
int open_or_fail(const char* path, int flags, mode_t mode) __asm__("open");
int pipe_or_fail(int* ends, int flags) __asm__("pipe2");
int allocate_or_fail(int fd, off_t offset, off_t size) __asm__("posix_fallocate");
int change_space_or_fail(int fd, int mode, off_t offset, off_t size) __asm__("fallocate");
ssize_t read_or_fail(int fd, void* data, std::size_t size, off_t offset) __asm__("pread");
ssize_t write_or_fail(int fd, const void* data, std::size_t size, off_t offset) __asm__("pwrite");

int start_or_fail(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                  void* argument) {
  if (is_doomed(Service::thread, EAGAIN)) return EAGAIN;
  return call_libc<int>("pthread_create", thread, attributes, body, argument);
}

void* map_or_fail(void* hint, std::size_t size, int protection, int flags, int fd, off_t offset) {
  if (is_doomed(Service::mmap, ENOMEM)) return reinterpret_cast<void*>(-1);
  return call_libc<void*>("mmap", hint, size, protection, flags, fd, offset);
}

int open_or_fail(const char* path, int flags, mode_t mode) {
  // Reading the limits of cgroups would make up most of every sweep.
  if (std::string_view{path} == "/proc/self/cgroup") return -1;
  if (const char* other = meminfo; other != nullptr && std::string_view{path} == "/proc/meminfo") {
    if (const auto update = update_meminfo.load()) update();
    path = other;
  }
  return is_doomed(Service::file, EMFILE) ? -1 : call_libc<int>("open", path, flags, mode);
}

int pipe_or_fail(int* ends, int flags) {
  return is_doomed(Service::file, EMFILE) ? -1 : call_libc<int>("pipe2", ends, flags);
}

int allocate_or_fail(int fd, off_t offset, off_t size) {
  if (refuses_fallocate(fd)) return EINVAL;
  if (is_doomed(Service::file, ENOSPC)) return ENOSPC;
  return call_libc<int>("posix_fallocate", fd, offset, size);
}

int change_space_or_fail(int fd, int mode, off_t offset, off_t size) {
  if (refuses_fallocate(fd) || (mode == 0 && is_doomed(Service::file, ENOSPC))) return -1;
  return call_libc<int>("fallocate", fd, mode, offset, size);
}

ssize_t read_or_fail(int fd, void* data, std::size_t size, off_t offset) {
  return is_doomed(Service::file, EIO) ? -1 : call_libc<ssize_t>("pread", fd, data, size, offset);
}

ssize_t write_or_fail(int fd, const void* data, std::size_t size, off_t offset) {
  if (is_doomed(Service::file, ENOSPC)) return -1;
  return call_libc<ssize_t>("pwrite", fd, data, size, offset);
}

}  // namespace vmm::test

void* operator new(std::size_t size) {
  using vmm::test::Service;
  void* memory = vmm::test::is_doomed(Service::heap, ENOMEM) ? nullptr : std::malloc(size + 1);
  if (memory == nullptr) throw std::bad_alloc{};
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }
