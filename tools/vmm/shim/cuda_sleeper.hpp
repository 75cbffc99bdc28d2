#pragma once

#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "common/registration.hpp"
#include "shim/cuda_drain.hpp"
#include "shim/cuda_sleep_steps.hpp"
#include "shim/gate.hpp"
#include "shim/loader_watch.hpp"
#include "shim/signals.hpp"

namespace vmm::run {

/// Runs a process's sleeps, its wakes and its exit, one at a time. It is thread-safe.
class Sleeper {
 public:
  Sleeper(Gate& gate, std::deque<Device>& devices, Objects& objects,
          const Registration& registration) noexcept
      : gate_(gate),
        registration_(registration),
        status_(registration.status()),
        steps_(devices, objects, status_),
        drain_(gate, objects) {}

  /// One attempt, which can throw `HeldUp`. `device` is null for all. Returns the bytes given back,
  /// or nothing if it was no longer wanted.
  std::optional<std::size_t> sleep(Device* device, std::size_t bytes, const SleepTerms& terms) {
    std::optional<std::size_t> released;
    once_drained(Need::progress, terms, [&] { released = release(device, bytes); });
    return released;
  }

  /// The same, and it gives back the contexts too. False if it was no longer wanted.
  bool sleep_deeply(const SleepTerms& terms) {
    return once_drained(Need::nothing, terms, [&] {
      if (steps_.state() == State::deep) return;
      release(nullptr, unlimited);
      steps_.give_back_contexts();
      // So it runs before libvmm's, which cannot ask for room, and without room cuts the exit
      // short.
      register_exit_handler();
    });
  }

  /// Brings back what `need` asks for, or throws `Shortage`. False if it is not this thread's turn.
  ///
  /// The work is done by a thread of the shim's own. So a signal handler can run on this one and
  /// wait for the wake in `exit`, and a profiler does not take the work for part of the program's
  /// call. But a call from a library's constructor does the work itself, since its thread has the
  /// loader's lock.
  bool try_to_wake(Need need, const RoomWait& wait, const DeferredSignals& signals) {
    if (!gate_.try_lock()) return false;
    if (must_let_exit_end()) {
      gate_.unlock();
      signals.allow([] { std::this_thread::sleep_for(std::chrono::milliseconds{10}); });
      return false;
    }
    const auto work = [&] {
      const Turn turn{*this};
      wake(need, wait);
    };
    if (loader_.is_free()) {
      run_on_own_thread(signals, work);
      return true;
    }
    gate_.unlock();
    wait_for_loader();
    if (!gate_.try_lock()) return false;
    work();
    return true;
  }

  /// Has `begin_exit` run before all the exit handlers that are registered so far. It does not run
  /// in a forked child, which has no contexts to restore.
  void register_exit_handler() noexcept {
    ::on_exit(
        [](int /*status*/, void* self) {
          auto& sleeper = *static_cast<Sleeper*>(self);
          if (sleeper.status_.pid == ::getpid()) sleeper.begin_exit();
        },
        this);
  }

  [[nodiscard]] bool is_exiting() const noexcept { return exiting_thread_ != std::thread::id{}; }

  /// If so, its calls must not wait at the gate.
  [[nodiscard]] static bool is_at_work_on_this_thread() noexcept { return has_turn; }

  void forget_context(CUcontext context) { drain_.forget_context(context); }

  void publish() {
    steps_.publish();
    status_.last_use = gate_.last_use();
  }

  /// When the process started, woke, or last got room from others.
  [[nodiscard]] Time staying_since() const noexcept { return staying_since_; }
  void begin_stay() noexcept { staying_since_ = now(); }

 private:
  /// Takes over the gate's lock. At the end the gate allows what the state does.
  class Turn {
   public:
    explicit Turn(Sleeper& sleeper) noexcept : sleeper_(sleeper) { has_turn = true; }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      has_turn = false;
      sleeper_.gate_.open(sleeper_.allowed());
      sleeper_.gate_.unlock();
    }

   private:
    Sleeper& sleeper_;
  };

  /// How long a thread waits for another where each may be waiting for the other.
  static constexpr Duration exit_patience = std::chrono::seconds{3};

  [[nodiscard]] Need allowed() const noexcept {
    const State state = steps_.state();
    return state == State::awake  ? Need::memory
           : state == State::deep ? Need::nothing
                                  : Need::progress;
  }

  /// False once `goes_on` is.
  template <class GoesOn, class Wait>
  bool lock_gate(const GoesOn& goes_on, const Wait& wait) {
    while (goes_on()) {
      const std::uint32_t seen = gate_.changes().value();
      if (gate_.try_lock()) return true;
      wait([&] { gate_.changes().wait(seen); });
    }
    return false;
  }

  /// `change` runs while the gate allows no more than `most`.
  bool once_drained(Need most, const SleepTerms& given, const std::function<void()>& change) {
    const SleepTerms terms{[&] { return !is_exiting() && given.is_wanted(); }, given.give_up_at};
    if (!lock_gate(terms.is_wanted, [](auto wait) { wait(); })) return false;
    const Turn turn{*this};
    if (!terms.is_wanted()) return false;
    if (!loader_.is_free()) throw HeldUp{"the loading of a library has not ended"};
    // The driver would hold back the calls of this sleep.
    if (steps_.state() != State::deep && LIBVMM(vmm_deep_sleep_is_asleep)())
      throw HeldUp{"the program's own deep sleep has not ended"};
    if (allowed() > most) {
      if (!drain_.attempt(allowed(), terms)) return false;
      gate_.open(most);
    }
    const SpareDescriptors::Loan descriptors;
    change();
    return true;
  }

  std::size_t release(Device* device, std::size_t bytes) {
    // The runtime that loads libvmm's kernels has exit handlers, which must not run before ours.
    if (!has_loaded_kernels_ && steps_.load_kernels()) {
      has_loaded_kernels_ = true;
      register_exit_handler();
    }
    return steps_.release(device, bytes);
  }

  void wake(Need need, const RoomWait& wait) {
    // A wait for room would keep the later exit handlers from running.
    if (has_prepared_exit_ && steps_.state() == State::deep)
      throw Failure{CUDA_ERROR_DEINITIALIZED, "the program is exiting without its contexts"};
    const SpareDescriptors::Loan descriptors;
    steps_.restore_contexts_in_turn(wait);
    if (need < Need::memory || steps_.state() == State::awake) return;
    gate_.open(Need::progress);
    steps_.resume_in_turn(wait);
    begin_stay();
    gate_.note_use();
    status_.last_use = now();
  }

  /// Libraries are unloading, so a wake is not safe. But an exit handler may be joining this
  /// thread.
  [[nodiscard]] bool must_let_exit_end() const noexcept {
    return is_exiting() && exiting_thread_ != std::this_thread::get_id() &&
           now() < exiting_since_.load() + exit_patience;
  }

  /// Waits for a sleep or a wake to end. Nothing sleeps after this, and the contexts are there for
  /// the libraries that unload, if room can be had for them.
  void begin_exit() noexcept try {
    if (has_prepared_exit_) return;
    const DeferredSignals signals;
    exiting_since_ = now();
    exiting_thread_ = std::this_thread::get_id();
    // A signal handler may have interrupted a call, which then keeps its locks.
    const Time deadline = now() + (Gate::is_this_thread_inside() ? exit_patience : forever);
    const auto goes_on = [&] { return now() < deadline; };
    const bool has_lock = lock_gate(goes_on, [&](auto wait) { signals.allow(wait); });
    has_prepared_exit_ = true;
    if (!has_lock) return;
    const Turn turn{*this};
    const AtEnd hold_back_wakes{[&] { exiting_since_ = now(); }};
    const SpareDescriptors::Loan descriptors;
    RoomWait wait{registration_.id()};
    steps_.restore_contexts_by(now() + exit_patience, wait);
  } catch (const std::exception& error) {
    warn(std::string{"the contexts cannot be restored for the exit: "} + error.what());
  } catch (const ForkedInHandler&) {  // NOLINT(bugprone-empty-catch): the child has nothing to do.
  }

  static inline thread_local bool has_turn = false;

  Gate& gate_;
  const Registration& registration_;
  Status& status_;
  SleepSteps steps_;
  Drain drain_;
  LoaderWatch loader_;
  bool has_loaded_kernels_ = false;
  std::atomic<Time> staying_since_ = now();
  std::atomic<Time> exiting_since_{};
  std::atomic<std::thread::id> exiting_thread_;
  std::atomic<bool> has_prepared_exit_ = false;
};

}  // namespace vmm::run
