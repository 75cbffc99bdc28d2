#pragma once

// What `vmm ps`, `vmm top` and `vmm metrics` know of a process, read from its status at one time.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "command/survey.hpp"
#include "common/text.hpp"
#include "vmm/size.hpp"

namespace vmm::run {

struct GpuReport {
  explicit GpuReport(const DeviceStatus& device)
      : uuid(printable(device.uuid.view())),
        limit(device.limit),
        unpausable(device.unpausable),
        resident(device.pausable + unpausable),
        paused(device.paused),
        offloaded(device.offloaded),
        wanted(device.is_waiting() ? device.wanted.load() : 0) {}

  [[nodiscard]] bool is_used() const {
    return resident != 0 || paused != 0 || offloaded != 0 || wanted != 0;
  }

  std::string uuid;
  std::uint64_t limit;
  std::uint64_t unpausable;
  std::uint64_t resident;
  std::uint64_t paused;
  std::uint64_t offloaded;
  std::uint64_t wanted;
};

struct Report {
  explicit Report(const Process& process)
      : id(printable(process.id)),
        name(printable(process.status->name.view())),
        pid(visible_pid(process)),
        state(state_of(process)),
        is_held(process.status->is_held),
        priority(process.status->priority),
        overflow(process.status->overflow),
        host(process.status->host_bytes),
        disk(process.status->disk_bytes),
        sleeps(process.status->sleeps),
        turns(process.status->turns),
        bytes_given(process.status->bytes_given),
        bytes_restored(process.status->bytes_restored),
        bytes_moved(process.status->bytes_moved),
        waited(process.status->waited),
        current_wait(current_wait_of(*process.status)) {
    for (const DeviceStatus& device : process.status->devices) {
      if (!device.uuid.view().empty()) gpus.emplace_back(device);
    }
    const bool uses_any = std::ranges::any_of(gpus, &GpuReport::is_used);
    for (const GpuReport& gpu : gpus) {
      if (gpu.is_used() || !uses_any) limit = std::min(limit, gpu.limit);
    }
    std::erase_if(gpus, [](const GpuReport& gpu) { return !gpu.is_used(); });
    is_partial = process.status->state == State::asleep &&
                 sum(&GpuReport::resident) > sum(&GpuReport::unpausable);
  }

  /// Over its GPUs.
  [[nodiscard]] std::uint64_t sum(std::uint64_t GpuReport::* bytes) const {
    std::uint64_t total = 0;
    for (const GpuReport& gpu : gpus) total += gpu.*bytes;
    return total;
  }

  std::string id;
  std::string name;
  std::optional<int> pid;
  std::string_view state;
  bool is_held;
  bool is_partial = false;  ///< It sleeps, but still has memory that it could give.
  int priority;
  std::vector<GpuReport> gpus;      ///< Those on which it has memory, or waits for some.
  std::uint64_t limit = unlimited;  ///< The smallest on those, or on all if there are none.
  std::uint64_t overflow;
  std::uint64_t host;
  std::uint64_t disk;
  std::uint64_t sleeps;
  std::uint64_t turns;
  std::uint64_t bytes_given;
  std::uint64_t bytes_restored;
  std::uint64_t bytes_moved;
  Duration waited;  ///< In the waits that have ended.
  Duration current_wait;

 private:
  static std::string_view state_of(const Process& process) {
    if (process.is_stopped()) return "stopped";
    if (std::ranges::any_of(process.status->devices, &DeviceStatus::is_waiting)) return "waiting";
    switch (process.status->state.load()) {
      case State::waking: return "waking";
      case State::asleep: return "asleep";
      case State::deep: return "deep";
      default: return "awake";
    }
  }

  static Duration current_wait_of(const Status& status) {
    Duration longest{};
    for (const DeviceStatus& device : status.devices) {
      const Time since = device.waiting_since;
      if (device.is_waiting() && since != Time{}) longest = std::max(longest, now() - since);
    }
    return longest;
  }
};

/// By name, and then by process id.
inline std::vector<Report> report_on_all() {
  std::vector<Report> reports;
  for (const Process& process : survey_processes()) reports.emplace_back(process);
  const auto order = [](const Report& each) { return std::tie(each.name, each.pid, each.id); };
  std::ranges::sort(reports, {}, order);
  return reports;
}

}  // namespace vmm::run
