#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "common/event_log.hpp"
#include "policy/plan.hpp"
#include "policy/waits.hpp"
#include "shim/turns/hand_over.hpp"
#include "shim/turns/participant.hpp"
#include "shim/turns/wait_report.hpp"

namespace vmm::run {

/// One call's wait for room, on any devices, until the call is made or given up. It does what the
/// plan says for this process.
class RoomWait {
 public:
  /// A waiter is notified of hand-overs, sleeps and idleness, but not of a free or an exit.
  static constexpr Duration polling_interval = std::chrono::milliseconds{250};

  enum class Outcome {
    granted,  ///< The memory is free, or `wait_for_piece` brings it. Call `succeed` or `fail` next.
    soon,     ///< Other hand-overs come first.
    later,
    empty_own_cache,
    give_context,
    hopeless,  ///< Waiting cannot help an allocation.
  };

  struct Wish {
    Demand bytes;
    Demand dispensable = {};  ///< Of those, the ones that it does without if they cannot be had.
    policy::Purpose purpose = policy::Purpose::wake;
    bool can_empty_cache = false;
    bool is_capturing = false;
  };

  /// `pause` is how long the program had made no call.
  RoomWait(Participant& participant, Duration pause) : participant_(participant), pause_(pause) {}
  RoomWait(const RoomWait&) = delete;
  RoomWait& operator=(const RoomWait&) = delete;
  ~RoomWait() {
    if (::getpid() == pid_) withdraw();  // A signal handler may have forked.
  }

  [[nodiscard]] bool has_timed_out() const noexcept { return waited() > settings().timeout; }

  /// Looks at the plan once. While givers get ready, it asks `goes_on` every 20 ms.
  Outcome ask(const Wish& wish, const HandOver::GoesOn& goes_on) {
    seen_news_ = participant_.news.value();
    look_again_at_ = now() + polling_interval;
    Survey survey = participant_.survey();
    survey.set_demand(wish.bytes, participant_.devices);
    note_neighbours(survey);
    const bool is_allocation = wish.purpose == policy::Purpose::allocation;
    // The room may also have come only just after the attempt, as when a giver was killed.
    const bool can_help = add_margin(survey, wish) || !std::exchange(has_tried_again_, true);
    has_lacked_room_ &= is_allocation && !can_help;  // A wake tries again after a while.
    if (is_allocation && (!can_help || !can_fit(survey)) && now() >= freed_by_) {
      report_.say_failures(survey);
      return Outcome::hopeless;
    }
    if (wish.is_capturing && now() >= freed_by_ &&
        policy::must_end_deadlock(survey.snapshot, survey.self())) {
      report_.say_deadlock();
      return Outcome::hopeless;
    }
    if (!join_queue(survey, wish)) return Outcome::later;
    if (wish.can_empty_cache && policy::empties_own_cache_first(survey.snapshot, survey.self()))
      return Outcome::empty_own_cache;
    if (now() >= freed_by_ && policy::must_give_context(survey.snapshot, survey.self()))
      return Outcome::give_context;

    const policy::Decision decision = decide(survey);
    const bool is_granted = decision.step == policy::Step::take;
    if (!is_granted || !decision.gifts.empty()) note_start(survey);
    if (is_granted && can_help && begin_taking(survey, decision, goes_on)) return Outcome::granted;
    look_again_at_ = std::min(look_again_at_, decision.look_again_at);
    if (waited() > silent_wait) {
      report_.say_what_is_awaited(survey, decision.step);
      if (!can_fit(survey) && now() >= freed_by_) report_.say_that_turns_cannot_help(survey);
      report_.say_delays();
    }
    return decision.step <= policy::Step::wait_ahead ? Outcome::soon : Outcome::later;
  }

  /// Until the plan may have changed, or a signal handler has run.
  void wait_for_news() const noexcept {
    const Duration left = std::min(look_again_at_ - now(), settings().timeout - waited());
    participant_.news.wait(seen_news_, std::max(left, clock_resolution));
  }

  [[nodiscard]] bool is_granted() const noexcept { return granted_at_.has_value(); }
  [[nodiscard]] bool has_givers() const noexcept { return hand_over_.has_value(); }

  /// False once all that was granted has arrived, or once `goes_on` is. Any thread can call it.
  bool wait_for_piece(const HandOver::GoesOn& goes_on) {
    return hand_over_ && hand_over_->wait_for_piece(goes_on);
  }

  /// The call has its memory. It does nothing unless the process stood in the queue for it.
  void succeed() {
    const Duration cost = granted_at_ ? PreciseClock::now() - *granted_at_ : Duration{};
    const bool was_waiting = leave([&](policy::Standing& standing) {
      is_granted() ? standing.be_served(now(), cost, rivals_) : standing.leave_queue();
    });
    if (!was_waiting || !first_gpu_) return;
    ++participant_.status().turns;
    log_event("turn",
              {{"gpu", first_gpu_->view()}, {"seconds", waited()}, {"hand_over_seconds", cost}});
    first_gpu_.reset();
  }

  /// What was granted has not been enough, or could not be used. It keeps its place.
  enum class Attempt { lacked_room, not_made };
  void fail(Attempt attempt) {
    if (!is_granted()) return;
    has_lacked_room_ = attempt == Attempt::lacked_room;
    stop_taking();
    participant_.notify_waiters();
  }

  /// Leaves the queue. The time until the next `ask` does not count towards the timeout.
  void withdraw() noexcept {
    leave([](policy::Standing& standing) { standing.leave_queue(); });
    looked_at_ = now();
  }

  /// For a wait that ends without the memory.
  void report_timeout() {
    report_.say_delays();
    log_event("timeout", {{"gpu", first_gpu_.value_or(Uuid{}).view()}, {"seconds", waited()}});
  }

 private:
  using PreciseClock = std::chrono::steady_clock;

  static constexpr std::uint64_t first_margin = std::uint64_t{32} << 20U;
  static constexpr std::uint64_t most_margin = std::uint64_t{2} << 30U;
  static constexpr Duration time_to_answer = std::chrono::milliseconds{100};
  /// A process that ends can leave the registry before the driver has taken back its memory.
  static constexpr Duration time_to_free = std::chrono::seconds{3};

  /// A wait looks at it several times a second. So a longer gap, as when the process was stopped,
  /// is no time in which it could have got room.
  [[nodiscard]] Duration waited() const noexcept {
    const Time time = now();
    waited_ += std::min<Duration>(time - std::exchange(looked_at_, time), std::chrono::seconds{1});
    return waited_;
  }

  static bool is_all_free(const Survey& survey) {
    return std::ranges::all_of(survey.self().gpus, [&](const policy::Usage& usage) {
      return usage.wanted <= survey.snapshot.free[usage.gpu];
    });
  }

  static bool can_fit(const Survey& survey) {
    return policy::can_fit(survey.snapshot, survey.self());
  }

  /// Where the room seemed to be there and the call has failed all the same, it needs more, for the
  /// driver's own tables. False if asking for more cannot help, so that the cause is another.
  bool add_margin(Survey& survey, const Wish& wish) {
    const auto apply = [&] {
      for (policy::Usage& usage : survey.snapshot.programs[0].gpus) {
        const std::uint64_t bytes = wish.bytes[usage.gpu];
        if (bytes == 0) continue;
        const std::uint64_t dispensable =
            wish.dispensable.empty() ? 0 : wish.dispensable[usage.gpu];
        const std::uint64_t least = std::max<std::uint64_t>(bytes - dispensable, 1);
        const auto most = policy::attainable_bytes(survey.snapshot, survey.self(), usage.gpu);
        usage.wanted = std::max(least, std::min(bytes + margin_, most));
      }
    };
    apply();
    if (!has_lacked_room_) return true;
    while (is_all_free(survey) && margin_ < most_margin) {
      margin_ = std::max(2 * margin_, first_margin);
      apply();
    }
    return !is_all_free(survey);
  }

  void note_neighbours(const Survey& survey) {
    std::set<std::uint64_t> ids;
    for (const policy::ProgramState& program : survey.snapshot.programs) ids.insert(program.id);
    if (!std::ranges::includes(ids, neighbour_ids_)) freed_by_ = now() + time_to_free;
    neighbour_ids_ = std::move(ids);
  }

  /// Also brings the survey up to date. False if another call of this process has its place.
  bool join_queue(Survey& survey, const Wish& wish) {
    policy::ProgramState& self = survey.snapshot.programs[0];
    const auto total = std::reduce(wish.bytes.begin(), wish.bytes.end());
    const Duration elapsed = waited() - std::exchange(counted_, waited_);
    return participant_.take_place(this, total, [&](policy::Standing& standing) {
      if (standing.phase == policy::Phase::running)
        standing.join_queue(now(), wish.purpose, pause_);
      standing.phase = policy::Phase::waiting;
      standing.purpose = wish.purpose;
      standing.note_capture(now(), wish.is_capturing);
      for (const policy::Usage& usage : self.gpus) {
        DeviceStatus& status = participant_.devices[usage.gpu].status();
        status.wanted = usage.wanted;
        status.waiting_since = usage.wanted != 0 ? standing.waiting_since : Time{};
      }
      policy::rank_with_job(standing, survey.snapshot, self);
      policy::count_wait(standing, survey.snapshot, self, elapsed);
      static_cast<policy::Standing&>(self) = standing;
    });
  }

  /// A stopped program's heartbeat takes seconds to show it, so the givers are looked at closely.
  static policy::Decision decide(Survey& survey) {
    while (true) {
      policy::Decision decision = policy::plan(survey.snapshot)[0];
      const auto stopped = std::ranges::find_if(decision.gifts, [&](const policy::Gift& gift) {
        return survey.process(gift.giver).is_stopped();
      });
      if (stopped == decision.gifts.end()) return decision;
      survey.snapshot.programs[stopped->giver].is_stopped = true;
    }
  }

  /// For a call that finds that it depends on others.
  void note_start(const Survey& survey) {
    if (first_gpu_) return;
    const policy::Usage& first = *std::ranges::find_if(survey.self().gpus, &policy::Usage::wanted);
    first_gpu_ = survey.uuid(first.gpu);
    log_event("wait", {{"gpu", first_gpu_->view()}, {"bytes", first.wanted}});
    // The first of them asks the givers for the whole job.
    for (const std::size_t peer : policy::peers_of(survey.snapshot, survey.self()))
      Channel::notify(survey.process(peer).id);
    if (survey.self().purpose != policy::Purpose::allocation) return;
    survey.notify([&](const policy::ProgramState& other) {
      return other.has_cache && survey.self().competes_with(other);
    });
  }

  bool begin_taking(const Survey& survey, const policy::Decision& decision,
                    const HandOver::GoesOn& goes_on) {
    bool is_taking = false;
    participant_.use_place(this, [&](policy::Standing& standing) {
      is_taking = !standing.is_giving;
      if (is_taking) standing.phase = policy::Phase::taking;
    });
    if (!is_taking) return false;
    if (!decision.gifts.empty() && !begin_hand_over(survey, decision, goes_on)) {
      stop_taking();
      look_again_at_ = now() + std::chrono::milliseconds{10};  // Others may be able to give.
      // One that cannot give while it waits may now borrow from this process instead.
      for (const policy::Gift& gift : decision.gifts) {
        if (gift.offer == policy::Offer::waiting_behind)
          Channel::notify(survey.process(gift.giver).id);
      }
      return false;
    }
    for (const Device& device : participant_.devices) device.status().waiting_since = Time{};
    rivals_ = policy::rivals_of(survey.snapshot, survey.self(), decision.gifts);
    granted_at_ = PreciseClock::now();
    return true;
  }

  bool begin_hand_over(const Survey& survey, const policy::Decision& decision,
                       const HandOver::GoesOn& goes_on) {
    const Time answer_by = now() + settings().timeout - waited() - time_to_answer;
    hand_over_.emplace(
        survey, decision.gifts, participant_.id(), answer_by,
        [this](const Process& giver, const Reply& reply) { report_.note_refusal(giver, reply); });
    return hand_over_->begin(goes_on);
  }

  void stop_taking() {
    hand_over_.reset();
    granted_at_.reset();
    participant_.use_place(
        this, [](policy::Standing& standing) { standing.phase = policy::Phase::waiting; });
  }

  /// False if it was not in the queue.
  template <class Change>
  bool leave(Change change) noexcept {
    hand_over_.reset();
    const bool was_waiting = participant_.leave_place(this, [&](policy::Standing& standing) {
      Status& status = participant_.status();
      if (first_gpu_) status.waited = status.waited.load() + now() - standing.waiting_since;
      change(standing);
      for (const Device& device : participant_.devices) {
        device.status().waiting_since = Time{};
        device.status().wanted = 0;
      }
    });
    granted_at_.reset();
    if (was_waiting) participant_.notify_waiters();
    return was_waiting;
  }

  Participant& participant_;
  const Duration pause_;
  const pid_t pid_ = ::getpid();
  WaitReport report_;
  std::optional<HandOver> hand_over_;
  std::optional<PreciseClock::time_point> granted_at_;
  policy::Rivals rivals_;
  std::optional<Uuid> first_gpu_;  // Once it depends on others.
  std::uint64_t margin_ = 0;
  bool has_lacked_room_ = false;
  bool has_tried_again_ = false;  // Although all that it could ask for was free.
  std::set<std::uint64_t> neighbour_ids_;
  Time freed_by_{};  // When the memory of the neighbours that have ended should be free.
  std::uint32_t seen_news_ = 0;
  Time look_again_at_{};
  mutable Time looked_at_ = now();
  mutable Duration waited_{};
  Duration counted_{};  // The part of `waited_` that the policy has been told of.
};

}  // namespace vmm::run
