#include <cstddef>
#include <exception>
#include <iostream>
#include <string>
#include <string_view>

#include "command/commands.hpp"
#include "common/cuda_devices.hpp"
#include "common/text.hpp"

namespace vmm::run {
namespace {

constexpr std::string_view usage = R"(Lets any CUDA program sleep, wake and share a GPU.

  vmm run [options] [--] PROGRAM [ARGUMENT...]
      --name NAME          for the other commands; by default the program's own
      --idle TIME          sleep after this long with no use, such as 30s or 5m
      --deep-idle TIME     give back the context too after this long with no use
      --limit SIZE         the most memory on each GPU, for all its processes, such as 20g
      --overflow SIZE      this much host memory stands in for what each GPU lacks
      --priority N         a higher one takes memory from busy programs too; by default 0
      --minimum-stay TIME  keep the memory for this long after getting it; by default 0
      --timeout TIME       how long a call waits for room; by default it never fails
      --max-host SIZE      the most host memory for backups and overflow, for each process and GPU
      --spill DIRECTORY    where backups go that do not fit in host memory
      --log FILE           append a line of JSON for each event; - is standard error
  vmm ps [--json]          list the processes
  vmm top [--interval TIME] [--count N]
                           the same list, renewed every second
  vmm metrics              print Prometheus metrics
  vmm sleep [--deep] [--hold] NAME|PID
                           with --hold it stays asleep until `vmm wake`
  vmm wake NAME|PID
  vmm set [--priority N] [--limit SIZE|none] NAME|PID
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
  if (command == "top") return show_live_view(arguments);
  if (command == "metrics") return print_metrics(arguments);
  if (command == "set") return change_settings(arguments);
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
  const int status = vmm::run::dispatch(argv[1], {argv + 2, static_cast<std::size_t>(argc - 2)});
  // A script must not take half of the metrics for all of them.
  if (!std::cout.flush()) throw std::runtime_error{"cannot write to standard output"};
  return status;
} catch (const vmm::run::UsageError& error) {
  std::cerr << "vmm: " << vmm::run::printable(error.what()) << "\nSee `vmm --help`.\n";
  return vmm::run::usage_status;
} catch (const std::exception& error) {
  std::cerr << "vmm: " << vmm::run::printable(error.what()) << '\n';
  return 1;
}
