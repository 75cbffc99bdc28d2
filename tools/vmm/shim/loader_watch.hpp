#pragma once

// `dlopen` holds the dynamic loader's lock while it runs a library's constructors, and those can
// call the driver. A sleep and a wake need that lock too, for `dlsym` and the like. So neither may
// wait for it while such a call waits at the gate.

#include <dlfcn.h>

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>

#include "shim/change_counter.hpp"
#include "shim/signals.hpp"

namespace vmm::run {

/// Returns once no other thread holds the loader's lock.
inline void wait_for_loader() noexcept {
  Dl_info unused{};
  ::dladdr(reinterpret_cast<void*>(&wait_for_loader), &unused);
}

/// Tells whether a thread holds the loader's lock. The loader has no such query, so a thread of its
/// own tries to take the lock. It is for one thread at a time.
class LoaderWatch {
 public:
  /// It waits a short time for the lock. True if no thread can be started.
  [[nodiscard]] bool is_free() try {
    if (steps_ == nullptr || steps_->value() == ended) start_attempt();
    while (steps_->value() == begun && now() < deadline_) steps_->wait(begun);
    return steps_->value() == ended;
  } catch (const std::exception&) {
    return true;
  }

 private:
  static constexpr std::uint32_t begun = 1;
  static constexpr std::uint32_t ended = 2;
  /// On a busy machine the thread may have to wait for a core.
  static constexpr Duration patience = std::chrono::milliseconds{200};

  void start_attempt() {
    const auto steps = std::make_shared<ChangeCounter>();
    start_detached_thread([steps] {
      steps->advance();
      wait_for_loader();
      steps->advance();
    });
    while (steps->value() < begun) steps->wait(0);
    steps_ = steps;
    deadline_ = now() + patience;
  }

  std::shared_ptr<ChangeCounter> steps_;
  Time deadline_{};
};

}  // namespace vmm::run
