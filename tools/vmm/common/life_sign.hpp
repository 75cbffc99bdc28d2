#pragma once

#include <linux/futex.h>
#include <pthread.h>

namespace vmm::run {

/// In shared memory, it tells others without a system call that a process has ended. It is a robust
/// mutex that is never unlocked, which the kernel marks when its holder dies.
class LifeSign {
 public:
  /// Call it once, on a thread that lasts as long as the process.
  void hold() noexcept {
    pthread_mutexattr_t attributes;
    ::pthread_mutexattr_init(&attributes);
    ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    if (::pthread_mutex_init(&mutex_, &attributes) == 0) ::pthread_mutex_lock(&mutex_);
    ::pthread_mutexattr_destroy(&attributes);
  }

  // Both are false where the system has no robust mutexes.
  [[nodiscard]] bool shows_life() const noexcept { return (word() & FUTEX_TID_MASK) != 0; }
  [[nodiscard]] bool shows_death() const noexcept { return (word() & FUTEX_OWNER_DIED) != 0; }

 private:
  /// Others map it read-only, so they cannot try to lock it.
  [[nodiscard]] int word() const noexcept {
    return __atomic_load_n(&mutex_.__data.__lock, __ATOMIC_ACQUIRE);
  }

  pthread_mutex_t mutex_{};
};

}  // namespace vmm::run
