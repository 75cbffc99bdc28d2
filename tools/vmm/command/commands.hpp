#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

namespace vmm::run {

/// What follows the name of a subcommand. A null pointer lies after its end.
using Arguments = std::span<char*>;

/// The arguments are wrong.
struct UsageError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Each returns the exit status.

/// It returns only if the program cannot be started.
int run_program(Arguments arguments);
int list_programs(Arguments arguments);
int show_live_view(Arguments arguments);
int print_metrics(Arguments arguments);
int put_to_sleep(Arguments arguments);
int wake_up(Arguments arguments);
int change_settings(Arguments arguments);
int print_cuda_devices();

}  // namespace vmm::run
