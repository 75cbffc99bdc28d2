#pragma once

// Device memory as nvidia-smi reports it. A process in a checkpoint has no other way to ask: its
// own calls of CUDA wait, and one of NVML can hang it.

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "vmm/backend/backend.hpp"
#include "vmm/detail/base/arithmetic.hpp"
#include "vmm/detail/os/program_output.hpp"
#include "vmm/error.hpp"
#include "vmm/size.hpp"

namespace vmm::detail {

/// One run of nvidia-smi, whose rows are a GPU's UUID and two numbers.
class CudaMemoryQuery {
 public:
  struct Row {
    std::string uuid;
    std::size_t first;
    std::size_t second;
  };

  /// The variable makes it report the whole device, also under a limit of `vmm run`.
  explicit CudaMemoryQuery(const char* query)
      : output_({"nvidia-smi", query, "--format=csv,noheader,nounits"}, "VMM_WHOLE_DEVICE=1") {}

  /// Other lines, such as those that say "[N/A]", are left out.
  [[nodiscard]] std::vector<Row> rows() {
    text_ = output_.read();
    std::vector<Row> found;
    for (std::string_view rest = text_; !rest.empty();) {
      std::string_view line = take_until(rest, "\n");
      const std::string_view uuid = take_until(line, ", ");
      const std::optional<std::size_t> first = number_in(take_until(line, ", "));
      const std::optional<std::size_t> second = number_in(line);
      if (first && second) found.push_back({std::string(uuid), *first, *second});
    }
    return found;
  }

  /// After `rows`: the first line that it printed.
  [[nodiscard]] std::string first_line() const { return text_.substr(0, text_.find('\n')); }

 private:
  static std::string_view take_until(std::string_view& text, std::string_view separator) {
    const std::string_view front = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(front.size() + separator.size(), text.size()));
    return front;
  }

  static std::optional<std::size_t> number_in(std::string_view text) {
    std::size_t number = 0;
    const auto [stop, error] = std::from_chars(text.begin(), text.end(), number);
    return error == std::errc{} && stop == text.end() ? std::optional{number} : std::nullopt;
  }

  ProgramOutput output_;
  std::string text_;
};

/// The memory of the machine's GPUs at one moment. They go by UUID, which holds whatever
/// CUDA_VISIBLE_DEVICES says.
class CudaMemoryUse {
 public:
  enum class Of { devices, devices_and_processes };

  explicit CudaMemoryUse(Of what) {
    CudaMemoryQuery devices{"--query-gpu=uuid,memory.free,memory.total"};
    if (what == Of::devices_and_processes) {
      CudaMemoryQuery processes{"--query-compute-apps=gpu_uuid,pid,used_memory"};
      for (const auto& [uuid, process, used] : processes.rows()) {
        if (used != 0) processes_[uuid][process] += used * 1_MiB;
      }
    }
    for (const auto& [uuid, free, total] : devices.rows()) {
      devices_[uuid] = {free * 1_MiB, total * 1_MiB};
    }
    first_line_ = devices.first_line();
  }

  [[nodiscard]] MemoryInfo of_device(const std::string& uuid) const {
    const auto found = devices_.find(uuid);
    if (found != devices_.end()) return found->second;
    fail(Cause::unavailable,
         "nvidia-smi does not give the free memory of " + uuid + ", but \"" + first_line_ + '"');
  }

  /// What would be free if all the processes that it lists were gone.
  [[nodiscard]] std::size_t free_without_processes(const std::string& uuid) const {
    std::size_t bytes = of_device(uuid).free;
    for (const auto& entry : processes_of(uuid)) bytes += entry.second;
    return bytes;
  }

  /// Whether it lists this process, by its id, on that device.
  [[nodiscard]] bool lists_this_process(const std::string& uuid) const {
    return processes_of(uuid).contains(static_cast<std::size_t>(::getpid()));
  }

  /// What this process had on the device, if it has given back all of that by the time of `later`.
  /// The rise of the free memory is the last resort, since other processes change it too.
  [[nodiscard]] std::size_t given_back(const std::string& uuid, const CudaMemoryUse& later) const {
    const Processes remaining = later.processes_of(uuid);
    std::size_t largest = 0;
    for (const auto& [process, bytes] : processes_of(uuid)) {
      if (remaining.contains(process)) continue;
      if (std::cmp_equal(process, ::getpid())) return bytes;
      largest = std::max(largest, bytes);  // In a container the ids may be the host's.
    }
    return largest != 0 ? largest : excess(later.of_device(uuid).free, of_device(uuid).free);
  }

 private:
  using Processes = std::map<std::size_t, std::size_t>;  // Bytes by process id.

  [[nodiscard]] Processes processes_of(const std::string& uuid) const {
    const auto found = processes_.find(uuid);
    return found != processes_.end() ? found->second : Processes{};
  }

  std::map<std::string, MemoryInfo> devices_;
  std::map<std::string, Processes> processes_;
  std::string first_line_;
};

}  // namespace vmm::detail
