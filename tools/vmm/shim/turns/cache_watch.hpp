#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "policy/plan.hpp"
#include "policy/waits.hpp"
#include "shim/cuda_program.hpp"
#include "shim/turns/torch_cache.hpp"

namespace vmm::run {

/// Empties the program's caches when programs begin to wait for each other, in case they then fit
/// together. A cache that the program needs fills up again, so it is not emptied a second time
/// unless the program has grown, or nobody has waited for a while.
class CacheWatch {
 public:
  explicit CacheWatch(Program& program) noexcept : program_(program) {}

  /// Call it several times a second.
  void look(const Survey& survey) {
    const bool is_wanted = policy::is_cache_wanted(survey.snapshot, survey.self());
    if (is_emptying_) {
      if (now() > started_at_ + policy::patience_for_caches) set_has_cache(false);
      return;
    }
    const std::uint64_t charged = this->charged();
    const bool has_cache = charged > charged_before_ + charged_before_ / 10 ||
                           (charged != 0 && now() > wanted_at_ + quiet_span);
    if (is_wanted) wanted_at_ = now();
    const bool can_empty = program_.status().state != State::deep && program_.has_arena();
    if (has_cache && is_wanted && can_empty) return start_emptying(charged);
    // One that has not allocated yet may do so before the next look.
    const bool may_have_cache = (has_cache && can_empty) || (charged_before_ == 0 && !is_wanted);
    if (survey.self().has_cache != may_have_cache) set_has_cache(may_have_cache);
  }

 private:
  static constexpr Duration quiet_span = std::chrono::minutes{1};
  static constexpr Duration longest_free = std::chrono::milliseconds{200};

  void set_has_cache(bool has_cache) {
    program_.participant.update([&](policy::Standing& own) { own.has_cache = has_cache; });
    if (!has_cache) program_.participant.notify_waiters();
  }

  /// On a thread of its own, since each free waits for the device.
  void start_emptying(std::uint64_t charged) {
    charged_before_ = charged;
    started_at_ = now();
    is_emptying_ = true;
    // It ends with the thread, or at once if none can be started.
    const std::shared_ptr<void> emptying{nullptr, [this](void*) { is_emptying_ = false; }};
    start_detached_thread([this, emptying, exit_delay = program_.sleeper.delay_exit()] {
      try {
        if (!program_.sleeper.is_exiting()) empty_caches();
      } catch (const std::exception& error) {
        warn(settings().name + " cannot empty its caches: " + error.what());
      }
      set_has_cache(false);
    });
  }

  void empty_caches() {
    CUcontext context = nullptr;
    program_.run(Need::context, [&] { context = give_back_unused(); });
    const std::optional<TorchCache> torch = TorchCache::find();
    if (!torch || context == nullptr) return;
    // A free waits for the device with the allocator locked, and work there may be waiting for the
    // program's next allocation. So that work must end first.
    const SleepTerms terms{[] { return true; }, started_at_ + policy::patience_for_caches};
    try {
      program_.sleeper.while_drained(terms, [&] { empty_torch_cache(*torch, context); });
    } catch (const HeldUp&) {
      return;  // The cache goes with the rest of the memory.
    }
  }

  /// A thread that stands at the gate may have the allocator's lock. So yet another thread takes
  /// that, and this one waits only for as long as memory is being freed.
  void empty_torch_cache(const TorchCache& torch, CUcontext context) {
    std::promise<void> promise;
    const std::future<void> ended = promise.get_future();
    start_detached_thread([this, torch, context, promise = std::move(promise),
                           exit_delay = program_.sleeper.delay_exit()]() mutable {
      const std::optional<Captures::Exclusion> no_captures =
          program_.objects.captures.try_exclude();
      // Without a context, the CUDA runtime would make one on the first device.
      if (no_captures && REAL(cuCtxSetCurrent)(context) == CUDA_SUCCESS) torch.empty();
      promise.set_value();
    });
    for (std::uint64_t before = unlimited; charged() < before;) {
      before = charged();
      if (ended.wait_for(longest_free) == std::future_status::ready) return;
    }
  }

  [[nodiscard]] std::uint64_t charged() const {
    std::uint64_t bytes = 0;
    for (const Device& device : program_.participant.devices) bytes += device.status().charged;
    return bytes;
  }

  /// Returns the context of a device that the program uses.
  CUcontext give_back_unused() {
    const std::unique_lock no_context_ends{program_.objects.primary_mutex, std::try_to_lock};
    const std::optional<Captures::Exclusion> no_captures = program_.objects.captures.try_exclude();
    if (!no_context_ends || !no_captures || LIBVMM(vmm_deep_sleep_is_asleep)()) return nullptr;
    CUcontext context = nullptr;
    for (const Device& device : program_.participant.devices) {
      if (device.arena() == nullptr) continue;
      context = device.context();
      if (program_.status().state != State::awake) continue;  // The sleep has done this.
      const ContextScope scope{context};
      program_.objects.give_back_unused(device);
    }
    return context;
  }

  Program& program_;
  std::atomic<bool> is_emptying_ = false;
  std::uint64_t charged_before_ = 0;  // When it last emptied them.
  Time started_at_{};
  Time wanted_at_ = now();
};

}  // namespace vmm::run
