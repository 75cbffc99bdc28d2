#pragma once

// NVML numbers devices by their bus. CUDA puts the fastest first, unless CUDA_DEVICE_ORDER says
// otherwise, and then applies CUDA_VISIBLE_DEVICES, which may name MIG instances. Only the driver
// knows the result, and starting it here would make it useless in the children that are forked
// later.

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "common/cuda_devices.hpp"
#include "common/registry.hpp"

namespace vmm::run {

/// The UUIDs of the devices that CUDA shows this process, by ordinal. Nothing if it is not known.
using CudaOrder = std::optional<std::vector<std::string>>;

inline constexpr const char* visible_variable = "CUDA_VISIBLE_DEVICES";

/// An empty list hides them all.
inline bool may_hide_devices() {
  return std::getenv(visible_variable) != nullptr;  // NOLINT(concurrency-mt-unsafe)
}

inline CudaOrder order_in_registry() {
  for (const Process& process : list_processes().processes) {
    if (!process.is_this_process()) continue;
    std::vector<std::string> uuids;
    for (const DeviceStatus& device : process.status->devices)
      uuids.emplace_back(device.uuid.view());
    return uuids;
  }
  return std::nullopt;
}

/// Has the command start the driver in a process of its own. A link to it lies beside this library.
inline CudaOrder ask_command_for_order() {
  Dl_info own{};
  ::dladdr(reinterpret_cast<void*>(&ask_command_for_order), &own);
  std::string command = std::filesystem::path{own.dli_fname}.replace_filename("vmm");
  std::string subcommand{cuda_devices_subcommand};
  const std::array<char*, 3> arguments{command.data(), subcommand.data(), nullptr};

  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return std::nullopt;
  const Descriptor output{ends[0]};
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t child = 0;
  const int error =
      ::posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  if (error != 0) return std::nullopt;

  std::string line;
  for (char next = 0; !line.ends_with('\n');) {
    const ssize_t got = ::read(output.get(), &next, 1);
    if (got == 0 || (got < 0 && errno != EINTR)) break;
    if (got > 0) line += next;
  }
  while (::waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  if (!line.ends_with('\n')) return std::nullopt;
  std::istringstream words{line};
  return std::vector<std::string>(std::istream_iterator<std::string>{words}, {});
}

/// Until the program starts CUDA, it can change the order through its variables.
inline CudaOrder cuda_order() {
  if (CudaOrder order = order_in_registry()) return order;
  struct Answer {
    std::string variables;
    CudaOrder order;
  };
  // There is no lock, since one that is held at a fork stays locked. So answers are never freed.
  static std::atomic<const Answer*> last = nullptr;
  const std::string variables =
      variable("CUDA_DEVICE_ORDER") + (may_hide_devices() ? "=" : "") + variable(visible_variable);
  const Answer* answer = last;
  if (answer == nullptr || answer->variables != variables) {
    last = answer = new Answer{variables, ask_command_for_order()};
  }
  return answer->order;
}

}  // namespace vmm::run
