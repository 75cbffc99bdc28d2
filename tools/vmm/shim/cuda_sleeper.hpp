#pragma once

#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "common/event_log.hpp"
#include "shim/cuda_drain.hpp"
#include "shim/cuda_sleep_steps.hpp"
#include "shim/gate.hpp"
#include "shim/loader_watch.hpp"
#include "shim/signals.hpp"
#include "shim/turns/room_wait.hpp"

namespace vmm::run {

/// Runs a process's sleeps, its wakes and its exit, one at a time. It is thread-safe.
class Sleeper {
 public:
  Sleeper(Gate& gate, std::deque<Device>& devices, Objects& objects,
          Participant& participant) noexcept
      : gate_(gate),
        objects_(objects),
        participant_(participant),
        status_(participant.status()),
        steps_(devices, objects, status_),
        drain_(gate, objects) {}

  /// One attempt, which can throw `HeldUp`. False if it was no longer wanted.
  bool sleep(const SleepTerms& terms) {
    return once_drained(Need::progress, terms, [&] { release_all(terms); });
  }

  struct Gift {
    Demand bytes;
    policy::Standing::Turn turn;
  };

  /// The same for a part of the memory. Once nothing uses that, it gives what `agree` says, if
  /// anything, and goes on for as long as `after_piece` is true.
  void give(const SleepTerms& terms, const std::function<std::optional<Gift>()>& agree,
            const std::function<bool()>& after_piece) {
    once_drained(Need::progress, terms, [&] {
      const std::optional<Gift> gift = agree();
      if (!gift) return;
      const policy::ProgramState own = participant_.state();
      const bool takes_turns = own.is_busy || own.phase != policy::Phase::running;
      configure(takes_turns ? std::optional{Device::Backups::plain} : std::nullopt);
      release(gift->bytes, gift->turn, terms, after_piece);
    });
  }

  /// For `agree`: lets each thread at the gate make one call, and waits until the work of those has
  /// ended too. It can throw `HeldUp`, and is false if the sleep is no longer wanted.
  bool make_next_calls(const SleepTerms& terms) {
    if (allowed() != Need::memory || !gate_.admit_waiters(Need::memory)) {
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
      return terms.is_wanted();
    }
    if (!drain_.attempt(Need::memory, terms)) return false;
    gate_.open(Need::progress);
    return true;
  }

  /// The same, and it gives back the contexts too. False if it was no longer wanted.
  bool sleep_deeply(const SleepTerms& terms) {
    return once_drained(Need::nothing, terms, [&] {
      if (steps_.state() == State::deep) return;
      release_all(terms);
      steps_.give_back_contexts();
      log_event("deep_sleep", {{"reason", terms.reason}});
      participant_.notify_waiters();
      // So it runs before libvmm's, which cannot ask for room, and without room cuts the exit
      // short.
      register_exit_handler();
    });
  }

  [[nodiscard]] Demand bytes_to_wake(Need need) const {
    return steps_.bytes_to_wake(exits_without_contexts() ? Need::nothing : need);
  }

  /// Brings back what `need` asks for, or throws `Shortage`. False if another thread is at work.
  ///
  /// The work is done by a thread of the shim's own. So a signal handler can run on this one and
  /// wait for the wake in `exit`, and a profiler does not take the work for part of the program's
  /// call. But a call from a library's constructor does the work itself, since its thread has the
  /// loader's lock.
  bool try_to_wake(Need need, const WaitForPiece& wait_for_piece, const DeferredSignals& signals) {
    if (!gate_.try_lock()) return false;
    if (must_let_exit_end()) {
      gate_.unlock();
      signals.allow([] { std::this_thread::sleep_for(std::chrono::milliseconds{10}); });
      return false;
    }
    const auto work = [&] {
      const Exclusive exclusive{*this};
      wake(need, wait_for_piece);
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
  [[nodiscard]] static bool is_at_work_on_this_thread() noexcept { return is_at_work; }

  void forget_context(CUcontext context) { drain_.forget_context(context); }

  void publish() {
    steps_.publish();
    status_.last_use = gate_.last_use();
  }

  /// Publishes whether the program is busy, and returns when that may next change by itself.
  Time update_activity() {
    if (steps_.state() != State::awake) return now() + forever;
    const Time use = drain_.has_found_work() ? now() : gate_.last_use();
    bool has_become_idle = false;
    const Time idle_from = participant_.update([&](policy::Standing& own) {
      // The calls of one that is giving stand at the gate.
      if (own.is_giving && own.is_busy) return now() + forever;
      has_become_idle = own.is_busy;
      own.note_use(now(), use);
      has_become_idle &= !own.is_busy && own.phase == policy::Phase::running;
      return own.is_busy ? use + own.idle_after : now() + forever;
    });
    if (has_become_idle) participant_.notify_waiters();
    return idle_from;
  }

  /// Runs `work` beside the program, unless it sleeps or captures. It keeps sleeps, captures and
  /// the end of a context from beginning meanwhile.
  void while_awake(const std::function<void()>& work) {
    if (!gate_.try_lock()) return;
    const Exclusive exclusive{*this};
    const std::unique_lock no_context_ends{objects_.primary_mutex, std::try_to_lock};
    const std::optional<Captures::Exclusion> no_captures = objects_.captures.try_exclude();
    if (!no_context_ends || !no_captures || is_exiting() || steps_.state() != State::awake) return;
    if (!loader_.is_free() || LIBVMM(vmm_deep_sleep_is_asleep)()) return;
    work();
    steps_.publish();
  }

  /// Runs `work` while the devices are idle, and the program can only ask, wait and free. It can
  /// throw `HeldUp`.
  void while_drained(const SleepTerms& terms, const std::function<void()>& work) {
    once_drained(Need::progress, terms, [&] {
      if (steps_.state() != State::deep) work();
    });
  }

  /// The same for work that moves memory, unless the program sleeps.
  void while_remapping(const SleepTerms& terms, const std::function<void()>& move) {
    const auto is_wanted = [&] { return steps_.state() == State::awake && terms.is_wanted(); };
    once_drained(Need::progress, {is_wanted, terms.give_up_at}, [&] { steps_.remap(move); });
  }

  [[nodiscard]] std::uint64_t sleeps_begun() const noexcept { return steps_.sleeps_begun(); }

  /// For a thread that calls the program's libraries: an exit waits a while for the result's end.
  [[nodiscard]] std::shared_ptr<void> delay_exit() const { return exit_delays_; }

 private:
  /// Takes over the gate's lock. At the end the gate allows what the state does.
  class Exclusive {
   public:
    explicit Exclusive(Sleeper& sleeper) noexcept : sleeper_(sleeper) { is_at_work = true; }
    Exclusive(const Exclusive&) = delete;
    Exclusive& operator=(const Exclusive&) = delete;
    ~Exclusive() {
      is_at_work = false;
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
    const Exclusive exclusive{*this};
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

  void configure(std::optional<Device::Backups> backups) {
    // The runtime that loads libvmm's kernels has exit handlers, which must not run before ours.
    if (steps_.configure(backups) && !std::exchange(has_loaded_kernels_, true))
      register_exit_handler();
  }

  void release_all(const SleepTerms& terms) {
    configure(Device::Backups::packed);
    release(Demand(participant_.devices.size(), unlimited), policy::Standing::Turn::ends, terms);
    participant_.notify_waiters();
  }

  void release(const Demand& bytes, policy::Standing::Turn turn, const SleepTerms& terms,
               const std::function<bool()>& after_piece = {}) {
    const Time start = now();
    const bool was_awake = steps_.state() == State::awake;
    update_activity();
    if (was_awake)
      participant_.update([&](policy::Standing& own) { own.fall_asleep(start, turn); });
    const std::size_t released = steps_.release(bytes, after_piece);
    if (!was_awake && released == 0) return;
    log_event("sleep",
              {{"reason", terms.reason},
               {"bytes", released},
               {"seconds", now() - start},
               terms.taker.empty() ? EventField{"for", nullptr} : EventField{"for", terms.taker}});
  }

  void wake(Need need, const WaitForPiece& wait_for_piece) {
    if (exits_without_contexts())
      throw Failure{CUDA_ERROR_DEINITIALIZED, "the program is exiting without its contexts"};
    if (status_.is_held && !is_exiting()) return;  // The hold has come while it waited for room.
    const SpareDescriptors::Loan descriptors;
    steps_.restore_contexts(wait_for_piece);
    if (need < Need::memory || steps_.state() == State::awake) return;
    gate_.open(Need::progress);
    steps_.resume(wait_for_piece);
    gate_.note_use();
    status_.last_use = now();
    participant_.update([](policy::Standing& own) { own.note_wake(now()); });
  }

  /// A wait for room would then keep the later exit handlers from running.
  [[nodiscard]] bool exits_without_contexts() const noexcept {
    return has_prepared_exit_ && steps_.state() == State::deep;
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
    for (const Time end = now() + exit_patience; exit_delays_.use_count() > 1 && now() < end;) {
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
    const bool has_lock = lock_gate(goes_on, [&](auto wait) { signals.allow(wait); });
    has_prepared_exit_ = true;
    if (!has_lock) return;
    const Exclusive exclusive{*this};
    const AtEnd hold_back_wakes{[&] { exiting_since_ = now(); }};
    const SpareDescriptors::Loan descriptors;
    restore_contexts_by(now() + exit_patience);
  } catch (const std::exception& error) {
    warn(std::string{"the contexts cannot be restored for the exit: "} + error.what());
  } catch (const ForkedInHandler&) {  // NOLINT(bugprone-empty-catch): the child has nothing to do.
  }

  /// It takes what other programs give at once, and does not wait for a turn.
  void restore_contexts_by(Time deadline) {
    if (steps_.state() != State::deep) return;
    const auto is_in_time = [&] { return now() < deadline; };
    RoomWait room{participant_, policy::long_pause};
    const Demand bytes = steps_.bytes_to_wake(Need::context);
    const bool needs_room = std::ranges::any_of(bytes, [](auto each) { return each != 0; });
    while (needs_room && is_in_time() && room.ask({bytes}, is_in_time) == RoomWait::Outcome::soon) {
      room.wait_for_news();
    }
    steps_.restore_contexts([&] { return room.wait_for_piece(is_in_time); });
  }

  static inline thread_local bool is_at_work = false;

  Gate& gate_;
  Objects& objects_;
  Participant& participant_;
  Status& status_;
  SleepSteps steps_;
  Drain drain_;
  LoaderWatch loader_;
  bool has_loaded_kernels_ = false;
  const std::shared_ptr<void> exit_delays_ = std::make_shared<char>();
  std::atomic<Time> exiting_since_{};
  std::atomic<std::thread::id> exiting_thread_;
  std::atomic<bool> has_prepared_exit_ = false;
};

}  // namespace vmm::run
