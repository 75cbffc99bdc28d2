#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "shim/cuda_sleeper.hpp"
#include "shim/interrupt_watch.hpp"
#include "shim/signals.hpp"
#include "shim/turns/allocator_caches.hpp"
#include "shim/turns/room_wait.hpp"

namespace vmm::run {

/// A call that could not be made at once. It waits outside the gate, so that the program can be put
/// to sleep meanwhile, and signal handlers run whenever it waits.
class WaitingCall {
 public:
  /// `shortage` is what the call has lacked, if the gate has let it through.
  WaitingCall(Gate& gate, Sleeper& sleeper, Participant& participant, const Objects& objects,
              Need need, std::optional<Shortage> shortage)
      : gate_(gate),
        sleeper_(sleeper),
        participant_(participant),
        objects_(objects),
        need_(need),
        shortage_(std::move(shortage)),
        room_(participant, shortage_ ? Duration{} : now() - gate.last_use()) {}

  void make(const std::function<void()>& call) try {
    sleeper_.update_activity();
    while (!try_to_make(call)) continue;
  } catch (const ForkedInHandler&) {
    throw Failure{CUDA_ERROR_NOT_INITIALIZED, "a forked child cannot use the driver"};
  }

 private:
  using Outcome = RoomWait::Outcome;

  bool try_to_make(const std::function<void()>& call) {
    const bool is_open = wait_while_sleep_begins();
    // A sleep may have let it through for one call, and waits until it has used that.
    if (is_open && shortage_ && gate_.is_locked()) static_cast<void>(Gate::Pass{gate_, need_});
    if (!is_open && is_held()) {
      wait_until_let_go();
      return false;
    }
    if (!get_room(is_open)) return false;
    if (!is_open && (!wake() || waits_for_job())) return false;
    while (shortage_ && room_.wait_for_piece([&] { return goes_on(); })) continue;
    try {
      const Gate::Pass pass{gate_, need_};
      if (!pass) {
        room_.fail(RoomWait::Attempt::not_made);
        return false;
      }
      if (shortage_) {
        call();
        room_.succeed();
      } else {  // A first try can wait for the device, which is no part of the hand-over.
        room_.succeed();
        signals_.allow(call);
      }
      return true;
    } catch (const Shortage& shortage) {
      if (is_last_try_) throw;
      shortage_ = shortage;
      room_.fail(RoomWait::Attempt::lacked_room);
      return false;
    }
  }

  /// True if the gate lets the call through, and false if the program must wake for it.
  bool wait_while_sleep_begins() {
    const Gate::Waiter waiter{gate_, need_};
    while (true) {
      const std::uint32_t seen = gate_.changes().value();
      if (waiter.may_pass()) return true;
      if (!gate_.is_locked()) return waiter.may_pass();
      signals_.allow([&] { gate_.changes().wait(seen); });
    }
  }

  [[nodiscard]] bool is_held() const {
    return participant_.status().is_held && !sleeper_.is_exiting();
  }

  void wait_until_let_go() {
    room_.withdraw();
    const std::uint32_t seen = participant_.news.value();
    if (is_interrupted()) {
      warn(settings().name + " is held asleep, and a signal has ended the wait for its wake");
      throw Failure{CUDA_ERROR_OUT_OF_MEMORY, "it is held asleep"};
    }
    if (is_held())
      signals_.allow([&] { participant_.news.wait(seen, RoomWait::polling_interval); });
    room_.withdraw();
  }

  /// False if the call is to look again.
  bool get_room(bool is_open) {
    RoomWait::Wish wish{.bytes = sleeper_.bytes_to_wake(is_open ? Need::nothing : need_)};
    if (shortage_) {
      // The driver does not always say how much it lacks.
      wish.bytes.at(static_cast<std::size_t>(shortage_->device)) +=
          std::clamp<std::size_t>(shortage_->bytes, 1, unlimited / 4);
      wish.purpose = policy::Purpose::allocation;
      wish.is_capturing = objects_.has_capture();
      // Emptying a cache waits for events and frees, which a capture may not survive.
      wish.can_empty_cache =
          shortage_->is_from_plain_allocation && is_open && !has_tried_cache_ && !wish.is_capturing;
    }
    if (!is_open) wish.dispensable = headroom_in(wish.bytes);
    if (!is_open && need_ == Need::memory) add_room_for_caches(wish);
    const auto first = std::ranges::find_if(wish.bytes, [](auto bytes) { return bytes != 0; });
    if (first == wish.bytes.end()) return true;
    const Shortage lacking =
        shortage_.value_or(Shortage{static_cast<int>(first - wish.bytes.begin()), *first});
    if (std::exchange(has_asked_, true)) give_up_if_due(lacking);

    const Outcome outcome = room_.ask(wish, [&] { return goes_on(); });
    // A program expects what cannot fit to fail at once. It is tried once more, because the others
    // may have nothing left for the very reason that they have just made the room.
    is_last_try_ = outcome == Outcome::hopeless && was_hopeless_;
    was_hopeless_ = outcome == Outcome::hopeless;
    switch (outcome) {
      case Outcome::granted: return true;
      case Outcome::hopeless:
        if (is_last_try_ && !is_open) throw Shortage{lacking};
        return is_open;
      case Outcome::empty_own_cache: return empty_own_cache();
      case Outcome::give_context: give_context(); break;
      default: break;
    }
    if (!is_interrupted()) signals_.allow([&] { room_.wait_for_news(); });
    return false;
  }

  /// The figure for restoring a context has headroom, which is free again for what comes next.
  [[nodiscard]] Demand headroom_in(const Demand& bytes) const {
    constexpr std::uint64_t most = std::uint64_t{64} << 20U;  // As in cuda_checkpoint.hpp.
    Demand headroom = sleeper_.bytes_to_wake(Need::context);
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      headroom[i] = std::min({most, headroom[i], excess(bytes[i], headroom[i])});
    }
    return headroom;
  }

  /// Otherwise a program that has emptied them would need a hand-over for each next allocation.
  void add_room_for_caches(RoomWait::Wish& wish) const {
    if (!participant_.state().has_emptied_caches() || sleeper_.is_exiting()) return;
    const Demand cache_bytes = participant_.cache_bytes();
    for (std::size_t i = 0; i < cache_bytes.size(); ++i) {
      wish.bytes[i] += cache_bytes[i];
      wish.dispensable[i] += cache_bytes[i];
    }
  }

  /// False if it has none that the shim can empty.
  bool empty_own_cache() {
    has_tried_cache_ = true;
    has_asked_ = false;
    const std::optional<TorchCache> torch =
        TorchCache::is_caller() ? TorchCache::find() : std::nullopt;
    // This thread has the allocator's lock for one device, and takes those for all the others. Two
    // such threads would wait for each other.
    static std::atomic<bool> is_emptying = false;
    if ((!torch && !CupyCache::is_loaded()) || is_emptying.exchange(true)) return false;
    const AtEnd end{[] { is_emptying = false; }};
    room_.withdraw();
    if (torch) torch->empty();
    AllocatorCaches{sleeper_, participant_, objects_}.empty_cupy();
    return true;
  }

  void give_context() try {
    const SleepTerms terms{.is_wanted = [] { return true; }, .reason = "room"};
    run_on_own_thread(signals_, [&] { sleeper_.sleep_deeply(terms); });
  } catch (const HeldUp&) {
    return;  // It tries again at its next look.
  } catch (const std::exception& error) {
    warn(settings().name +
         " cannot give its context to a program that needs the room: " + error.what());
    participant_.update([](policy::Standing& own) {
      own.keeps_context_until = now() + policy::retry_after_failed_deep_sleep;
    });
    participant_.notify_waiters();
  }

  /// It loads each piece as soon as a giver has released it. False if the call is to look again.
  bool wake() {
    const bool was_exiting = sleeper_.is_exiting();
    const auto wait_for_piece = [&] {
      return room_.wait_for_piece([&] {
        return sleeper_.is_exiting() == was_exiting && !room_.has_timed_out() &&
               !(interrupts_ && interrupts_->is_interrupted());
      });
    };
    try {
      if (sleeper_.try_to_wake(need_, room_.has_givers() ? wait_for_piece : WaitForPiece{},
                               signals_))
        return true;
      room_.fail(RoomWait::Attempt::not_made);
    } catch (const Shortage& shortage) {
      // With nothing to load, only the driver's own tables can have lacked room.
      if (!room_.is_granted()) shortage_ = shortage;
      room_.fail(RoomWait::Attempt::lacked_room);
    }
    return false;
  }

  /// For a call that has woken the process. True if it has waited for the rest of its job to wake,
  /// and is to look again.
  bool waits_for_job() {
    const auto is_job_waking = [&] {
      const Survey survey = participant_.survey();
      return !survey.self().is_asleep &&
             policy::awaits_wake_of_peer(survey.snapshot, survey.self());
    };
    if (shortage_ || !is_job_waking()) return false;
    room_.succeed();
    do {
      gate_.note_use();  // It is not idle.
      signals_.allow([] { std::this_thread::sleep_for(std::chrono::milliseconds{10}); });
    } while (goes_on() && !sleeper_.is_exiting() && is_job_waking());
    return true;
  }

  bool goes_on() {
    signals_.allow([] {});
    return !is_interrupted() && !room_.has_timed_out();
  }

  bool is_interrupted() {
    if (!interrupts_) interrupts_.emplace();
    return interrupts_->is_interrupted();
  }

  void give_up_if_due(const Shortage& lacking) {
    const bool is_signalled = is_interrupted();
    if (was_hopeless_ || (!is_signalled && !room_.has_timed_out())) return;
    room_.report_timeout();
    warn(std::string{lacking.what()} + (is_signalled ? ", and a signal has ended the wait for it"
                                                     : ", and the time to wait for it is over"));
    throw Shortage{lacking};
  }

  const DeferredSignals signals_;  // It comes first, since the others' destructors need it too.
  Gate& gate_;
  Sleeper& sleeper_;
  Participant& participant_;
  const Objects& objects_;
  const Need need_;
  std::optional<Shortage> shortage_;
  RoomWait room_;
  std::optional<InterruptWatch> interrupts_;
  bool has_asked_ = false;
  bool has_tried_cache_ = false;
  bool was_hopeless_ = false;
  bool is_last_try_ = false;
};

}  // namespace vmm::run
