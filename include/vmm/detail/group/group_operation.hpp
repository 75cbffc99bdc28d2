#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "vmm/detail/arena/operation.hpp"
#include "vmm/detail/base/start_thread.hpp"
#include "vmm/detail/group/stage_barrier.hpp"

namespace vmm::detail {

/// One `Operation` in each of some arenas, with a common decision to commit. Making it locks the
/// tags.
class GroupOperation {
 public:
  GroupOperation(std::span<const std::shared_ptr<ArenaState>> arenas, const TagSelection& selection)
      : barrier_(arenas.size()), members_(arenas.size()) {
    // All groups lock in one order, so that two with common arenas never wait for each other.
    std::map<std::size_t, std::size_t> by_address;
    for (std::size_t i = 0; i < arenas.size(); ++i)
      by_address.emplace(address_of(arenas[i].get()), std::size_t{i});
    // No arena's tags are locked while a capture on another device is waited for.
    std::vector<AnyDevice> devices;
    for (const auto& arena : arenas) {
      if (selection.waits_for_device(*arena->allocator())) devices.push_back(arena->device());
    }
    const CaptureExclusions no_captures = exclude_captures_on(std::move(devices));
    for (const auto& [address, index] : by_address) {
      Member& member = members_[index];
      member.barrier = &barrier_;
      member.index = index;
      member.arena = arenas[index];
      member.operation = with_context(
          member.name(), [&] { return std::make_unique<Operation>(member.arena, selection); });
      member.were_resident = member.operation->resident_tags();
      member.operation->detach();
    }
  }

  /// Runs once, and unlocks the tags. It throws the first failure.
  std::vector<Report> run(PauseOptions options) {
    const std::function<void()> confirm = std::exchange(options.confirm, nullptr);
    std::vector<Report> reports(members_.size());
    std::vector<std::thread> threads;
    threads.reserve(members_.size());
    for (Member& member : members_) {
      const auto run_member = [&, own = &member] { reports[own->index] = own->run(options); };
      if (&member == &members_.back()) {
        member.confirm = &confirm;
        member.catching(run_member);
        break;
      }
      member.catching([&] {
        threads.push_back(start_thread([run_member, own = &member] {
          const Process::ExitGuard guard;
          own->catching(run_member);
        }));
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (Member& member : members_) member.operation.reset();
    if (const auto first = barrier_.first_to_fail())
      std::rethrow_exception(members_[*first].failure);
    return reports;
  }

  /// After a failure: the tags that this has paused in some arenas, and left resident in others.
  [[nodiscard]] std::vector<std::string> divided_tags() const {
    std::map<std::string, bool> is_paused;
    std::vector<std::string> divided;
    for (const Member& member : members_) {
      for (const std::string& tag : member.were_resident) {
        const bool here = member.arena->is_paused(tag);
        if (is_paused.emplace(tag, here).first->second != here) divided.push_back(tag);
      }
    }
    return divided;
  }

 private:
  struct Member final : OperationObserver {
    void on_stage(Stage stage) override {
      if (stage != Stage::mapped) barrier->arrive_and_wait(index, stage);
      if (stage != Stage::copied) return;
      if (confirm == nullptr) return barrier->wait_for_confirmation();
      if (*confirm) (*confirm)();
      barrier->confirm();
    }
    void on_failure() noexcept override { barrier->report_failure(index); }

    Report run(const PauseOptions& options) {
      return with_context(name(), [&] { return operation->run(options, {}, this); });
    }

    [[nodiscard]] std::string name() const {
      return "arena " + std::to_string(index) + " of the group";
    }

    template <class Step>
    void catching(Step step) noexcept try {
      step();
    } catch (...) {
      failure = std::current_exception();
      on_failure();
    }

    StageBarrier* barrier = nullptr;
    std::size_t index = 0;
    const std::function<void()>* confirm = nullptr;  // Set for the member on the calling thread.
    std::shared_ptr<ArenaState> arena;
    std::unique_ptr<Operation> operation;
    std::vector<std::string> were_resident;
    std::exception_ptr failure;
  };

  StageBarrier barrier_;
  std::vector<Member> members_;
};

}  // namespace vmm::detail
