#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "policy/plan.hpp"
#include "policy/waits.hpp"
#include "shim/cuda_program.hpp"
#include "shim/turns/allocator_caches.hpp"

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
    const std::uint64_t charged = program_.participant.charged();
    const bool has_cache = charged > charged_before_ + charged_before_ / 10 ||
                           (charged != 0 && now() > wanted_at_ + quiet_span);
    if (is_wanted) wanted_at_ = now();
    const bool can_empty = program_.status().state != State::deep && program_.has_arena();
    const bool is_due = has_cache || now() >= retry_at_.load();
    if (is_due && is_wanted && can_empty) return start_emptying(charged);
    // One that has not allocated yet may do so before the next look.
    const bool may_have_cache = (has_cache && can_empty) || (charged_before_ == 0 && !is_wanted);
    if (survey.self().has_cache != may_have_cache) set_has_cache(may_have_cache);
  }

 private:
  static constexpr Duration quiet_span = std::chrono::minutes{1};

  void set_has_cache(bool has_cache) {
    program_.participant.update([&](policy::Standing& own) { own.has_cache = has_cache; });
    if (!has_cache) program_.participant.notify_waiters();
  }

  /// On a thread of its own, since each free waits for the device.
  void start_emptying(std::uint64_t charged) {
    charged_before_ = charged;
    started_at_ = now();
    retry_at_ = forever;
    is_emptying_ = true;
    // It ends with the thread, or at once if none can be started.
    const std::shared_ptr<void> emptying{nullptr, [this](void*) { is_emptying_ = false; }};
    start_detached_thread([this, emptying, exit_delay = program_.sleeper.delay_exit()] {
      try {
        if (!program_.sleeper.is_exiting() && !empty_caches())
          retry_at_ = now() + policy::retry_after_failure;
      } catch (const std::exception& error) {
        warn(settings().name + " cannot empty its caches: " + error.what());
      }
      set_has_cache(false);
    });
  }

  /// False if the program's work has kept it from doing so.
  bool empty_caches() try {
    bool has_context = false;
    program_.run(Need::context, [&] { has_context = give_back_unused(); });
    if (!has_context || !AllocatorCaches::are_there()) return has_context;
    const AllocatorCaches caches{program_.sleeper, program_.participant, program_.objects};
    const SleepTerms terms{[] { return true; }, started_at_ + policy::patience_for_caches};
    program_.sleeper.while_drained(terms, [&] { caches.empty_all(); });
    return true;
  } catch (const HeldUp&) {
    return false;
  }

  /// False if the program has no context that can be used now.
  bool give_back_unused() {
    const std::unique_lock no_context_ends{program_.objects.primary_mutex, std::try_to_lock};
    const std::optional<Captures::Exclusion> no_captures = program_.objects.captures.try_exclude();
    if (!no_context_ends || !no_captures || LIBVMM(vmm_deep_sleep_is_asleep)()) return false;
    for (const Device& device : program_.participant.devices) {
      // A sleep has done this.
      if (device.arena() == nullptr || program_.status().state != State::awake) continue;
      const ContextScope scope{device.context()};
      program_.objects.give_back_unused(device);
    }
    return program_.has_arena();
  }

  Program& program_;
  std::atomic<bool> is_emptying_ = false;
  std::atomic<Time> retry_at_{forever};
  std::uint64_t charged_before_ = 0;  // When it last emptied them.
  Time started_at_{};
  Time wanted_at_ = now();
};

}  // namespace vmm::run
