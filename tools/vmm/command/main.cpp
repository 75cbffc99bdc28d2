#include <cstddef>
#include <exception>
#include <iostream>
#include <string>
#include <string_view>

#include "command/commands.hpp"
#include "common/cuda_devices.hpp"

namespace vmm::run {
namespace {

constexpr std::string_view usage = R"(Lets any CUDA program sleep, wake and share a GPU.

  vmm run [options] [--] PROGRAM [ARGUMENT...]
      --name NAME          for the other commands; by default the program's own
      --idle TIME          sleep after this long with no use, such as 30s or 5m
      --limit SIZE         the most memory on each GPU, for all its processes, such as 20g
      --priority N         a higher one takes memory from busy programs too; by default 0
      --minimum-stay TIME  keep the memory for this long after getting it; by default 2s
      --timeout TIME       how long a call waits for room; by default 300s
      --max-host SIZE      the most host memory for the backups of each process, for each GPU
      --spill DIRECTORY    where backups go that do not fit in host memory
  vmm ps [--json]
  vmm sleep [--deep] NAME|PID
  vmm wake NAME|PID
  vmm --version
)";

constexpr int usage_status = 2;

int dispatch(std::string_view command, Arguments arguments) {
  const bool wants_help = !arguments.empty() && arguments[0] == std::string_view{"--help"};
  if (command == "--help" || command == "-h" || command == "help" || wants_help) {
    std::cout << usage;
    return 0;
  }
  if (command == "--version") {
    std::cout << "vmm " << VMM_VERSION << '\n';
    return 0;
  }
  if (command == "run") return run_program(arguments);
  if (command == "ps") return list_programs(arguments);
  if (command == "sleep") return put_to_sleep(arguments);
  if (command == "wake") return wake_up(arguments);
  if (command == cuda_devices_subcommand) return print_cuda_devices();
  throw UsageError{"there is no command \"" + std::string{command} + '"'};
}

}  // namespace
}  // namespace vmm::run

int main(int argc, char** argv) try {
  if (argc < 2) {
    std::cerr << vmm::run::usage;
    return vmm::run::usage_status;
  }
  return vmm::run::dispatch(argv[1], {argv + 2, static_cast<std::size_t>(argc - 2)});
} catch (const vmm::run::UsageError& error) {
  std::cerr << "vmm: " << error.what() << "\nSee `vmm --help`.\n";
  return vmm::run::usage_status;
} catch (const std::exception& error) {
  std::cerr << "vmm: " << error.what() << '\n';
  return 1;
}
