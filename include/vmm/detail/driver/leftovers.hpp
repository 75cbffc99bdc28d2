#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <utility>

namespace vmm::detail {

/// Clean-up that destructors could not do, because the wait for the device was refused. The next
/// wait that succeeds does it. Thread-safe.
class Leftovers {
 public:
  struct Task {
    int ordinal;
    std::function<void()> run;
  };
  using Tasks = std::list<Task>;

  void add(int ordinal, std::function<void()> run) {
    const std::lock_guard lock{mutex_};
    tasks_.push_back({ordinal, std::move(run)});
  }

  /// Calls `wait`. If that succeeds, it returns the tasks that the device had before the wait.
  template <class Wait>
  [[nodiscard]] Tasks take_after(int ordinal, Wait wait) {
    Tasks taken = take(ordinal);
    try {
      wait();
    } catch (...) {
      const std::lock_guard lock{mutex_};
      tasks_.splice(tasks_.end(), taken);
      throw;
    }
    return taken;
  }

 private:
  Tasks take(int ordinal) {
    const std::lock_guard lock{mutex_};
    Tasks taken;
    for (auto next = tasks_.begin(); next != tasks_.end();) {
      const auto task = next++;
      if (task->ordinal == ordinal) taken.splice(taken.end(), tasks_, task);
    }
    return taken;
  }

  std::mutex mutex_;
  Tasks tasks_;
};

}  // namespace vmm::detail
