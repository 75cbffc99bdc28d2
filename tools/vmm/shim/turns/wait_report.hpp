#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "policy/plan.hpp"
#include "shim/turns/survey.hpp"

namespace vmm::run {

/// What one wait for room says on standard error. It says nothing twice.
class WaitReport {
 public:
  void note_refusal(const Process& giver, const Reply& reply) {
    const std::string start = std::string{giver.status->name.view()} + " cannot give room";
    const std::string reason{reply.error.view()};
    if (reply.is_temporary) {
      delays_[giver.id] = start + " yet: " + reason;
    } else if (failed_ids_.insert(giver.id).second) {
      warn(start + ": " + reason);
    }
  }

  /// Names those that were willing to give room, but were held up.
  void say_delays() {
    for (const auto& [id, message] : delays_) {
      if (delayed_ids_.insert(id).second) warn(message);
    }
  }

  /// Names those that have just failed to give room to another program.
  void say_failures(const Survey& survey) {
    for (std::size_t i = 1; i < survey.snapshot.programs.size(); ++i) {
      const policy::ProgramState& other = survey.snapshot.programs[i];
      if (other.has_failed && survey.self().competes_with(other))
        note_refusal(survey.process(i), {.error = decltype(Reply::error){cannot_save}});
    }
  }

  /// For a long wait. An ordinary wait for a turn is mentioned only once in a process.
  void say_what_is_awaited(const Survey& survey, policy::Step step) {
    static std::atomic<bool> has_mentioned_turns = false;
    if (has_said_what_) return;
    if (step != policy::Step::wait_long && has_mentioned_turns.exchange(true)) return;
    has_said_what_ = true;
    for (const policy::Usage& usage : survey.self().gpus) {
      if (usage.wanted == 0) continue;
      warn(settings().name + " waits for " + format_size(usage.wanted) + " on device " +
           std::to_string(usage.gpu) + ", where " + format_size(survey.snapshot.free[usage.gpu]) +
           " is free" + describe_holders(survey, usage.gpu));
    }
  }

  /// For a wake that needs more than the others could give.
  void say_that_turns_cannot_help(const Survey& survey) {
    // Those have been named as the cause already.
    if (std::ranges::any_of(survey.snapshot.programs, &policy::ProgramState::has_failed)) return;
    if (std::exchange(has_said_no_help_, true)) return;
    warn(settings().name +
         " does not fit beside the contexts and the other memory that cannot sleep. It waits until "
         "another program ends, or gives its context back with `vmm sleep --deep`");
  }

  void say_deadlock() {
    if (std::exchange(has_said_deadlock_, true)) return;
    warn(settings().name +
         " gets no room: it and another program need each other's memory, and neither can give "
         "any during its graph capture");
  }

 private:
  static constexpr const char* cannot_save = "it has failed to save its memory";

  static std::string describe_holders(const Survey& survey, std::size_t gpu) {
    std::string text;
    for (std::size_t i = 1; i < survey.snapshot.programs.size(); ++i) {
      const policy::ProgramState& holder = survey.snapshot.programs[i];
      if (holder.on(gpu).resident == 0) continue;
      text += "; " + std::string{survey.process(i).status->name.view()} + " has " +
              format_size(holder.on(gpu).resident) + ", and " + why_kept(holder, survey);
    }
    return text;
  }

  static std::string why_kept(const policy::ProgramState& holder, const Survey& survey) {
    const Time time = survey.snapshot.now;
    if (holder.is_stopped) return "is stopped";
    if (holder.phase != policy::Phase::running) return "waits for room too";
    if (holder.has_failed) return "has failed to save it";
    if (time < holder.unable_until) return "its calls or its work have not ended";
    if (time >= policy::gives_from(holder, survey.self())) return "would give it";
    if (time < holder.stay_start + holder.minimum_stay) return "its minimum stay is not over";
    return holder.priority > survey.self().priority ? "is busy with a higher priority"
                                                    : "it is its turn";
  }

  std::map<std::string, std::string> delays_;  // By the giver's id.
  std::set<std::string> delayed_ids_;
  std::set<std::string> failed_ids_;
  bool has_said_what_ = false;
  bool has_said_no_help_ = false;
  bool has_said_deadlock_ = false;
};

}  // namespace vmm::run
