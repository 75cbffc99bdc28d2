#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <utility>
#include <vector>

#include "shim/cuda_program.hpp"

namespace vmm::run {

/// Pinning host memory takes longer than copying to it. So while a busy program holds memory that a
/// sleeping neighbour will need, it gets the host memory for that much, a piece at a time.
class BackupPreparer {
 public:
  explicit BackupPreparer(Program& program)
      : program_(program), progress_(program.participant.devices.size()) {}

  /// Call it several times a second, and again at once if it is true.
  bool look(const Survey& survey) {
    const policy::ProgramState& self = survey.self();
    // One that is waiting to grow has time for it, and its neighbour may want the memory back soon.
    if (!self.is_busy || self.is_asleep) return false;
    bool has_worked = false;
    for (const policy::Usage& usage : self.gpus) has_worked |= look_at(survey, usage);
    return has_worked;
  }

 private:
  struct Progress {
    std::uint64_t resident = 0;
    std::uint64_t prepared = 0;
    Time start_again_at = forever;
    Time not_before{};
  };

  static constexpr Duration time_to_settle = std::chrono::milliseconds{500};
  static constexpr Duration retry_delay = std::chrono::minutes{1};

  bool look_at(const Survey& survey, const policy::Usage& usage) {
    Progress& progress = progress_[usage.gpu];
    // What it has prepared may have been freed. Starting again at each change would pin memory for
    // buffers that do not last.
    if (std::exchange(progress.resident, usage.resident) != usage.resident)
      progress.start_again_at = now() + time_to_settle;
    if (now() >= progress.start_again_at) {
      progress.start_again_at = forever;
      progress.prepared = 0;
    }
    const std::uint64_t needed = most_needed_by_a_neighbour(survey, usage.gpu);
    if (needed <= progress.prepared || now() < progress.not_before) return false;
    Device& device = program_.device(static_cast<int>(usage.gpu));
    const std::uint64_t cache_bytes = program_.participant.cache_bytes()[usage.gpu];
    bool has_worked = false;
    try {
      program_.sleeper.while_awake([&] {
        const std::uint64_t without_copy = device.free_bytes() + cache_bytes;
        const std::uint64_t lacking = std::min(usage.resident, excess(needed, without_copy));
        progress.prepared =
            std::max<std::uint64_t>(progress.prepared, device.statistics().backup_bytes);
        if (progress.prepared >= lacking) return;
        progress.prepared = std::min<std::uint64_t>(progress.prepared + device.piece_size(),
                                                    lacking + lacking / 16);
        has_worked = device.prepare_release(progress.prepared);
      });
    } catch (const std::exception&) {
      progress.not_before = now() + retry_delay;  // The release will say what the trouble is.
    }
    return has_worked;
  }

  static std::uint64_t most_needed_by_a_neighbour(const Survey& survey, std::size_t gpu) {
    std::uint64_t most = 0;
    for (std::size_t i = 1; i < survey.snapshot.programs.size(); ++i) {
      const policy::ProgramState& other = survey.snapshot.programs[i];
      const Status& status = *survey.process(i).status;
      const DeviceStatus* const device = status.find(survey.uuid(gpu));
      if (device == nullptr || other.is_stopped || status.is_held) continue;
      most = std::max({most, device->paused.load(), device->wanted.load()});
    }
    return most;
  }

  Program& program_;
  std::vector<Progress> progress_;  // By device.
};

}  // namespace vmm::run
