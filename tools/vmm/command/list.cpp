// `vmm ps`

#include <algorithm>
#include <array>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <string>
#include <tuple>
#include <vector>

#include "command/commands.hpp"
#include "command/survey.hpp"
#include "vmm/size.hpp"

namespace vmm::run {
namespace {

struct Row {
  explicit Row(const Process& process)
      : name(process.status->name.view()), pid(process.status->pid), state(state_of(process)) {
    for (const DeviceStatus& device : process.status->devices) {
      resident += device.pausable + device.unpausable;
      unpausable += device.unpausable;
      paused += device.paused;
    }
    host = process.status->host_bytes;
    disk = process.status->disk_bytes;
  }

  static const char* state_of(const Process& process) {
    if (process.is_stopped()) return "stopped";
    if (std::ranges::any_of(process.status->devices, &DeviceStatus::is_waiting)) return "waiting";
    constexpr std::array names{"awake", "waking", "asleep", "deep"};
    return names.at(static_cast<std::size_t>(process.status->state.load()));
  }

  std::string name;
  int pid;
  const char* state;
  std::uint64_t resident = 0, unpausable = 0, paused = 0, host = 0, disk = 0;
};

void print_json(const std::vector<Row>& rows) {
  std::cout << '[';
  for (const Row& row : rows) {
    // A name has no control characters, so JSON needs no more than this quoting.
    std::cout << (&row == rows.data() ? "\n" : ",\n") << R"(  {"name": )" << std::quoted(row.name)
              << R"(, "pid": )" << row.pid << R"(, "state": )" << std::quoted(row.state)
              << R"(, "resident_bytes": )" << row.resident << R"(, "unpausable_bytes": )"
              << row.unpausable << R"(, "paused_bytes": )" << row.paused << R"(, "host_bytes": )"
              << row.host << R"(, "disk_bytes": )" << row.disk << '}';
  }
  std::cout << (rows.empty() ? "]\n" : "\n]\n");
}

void print_table(const std::vector<Row>& rows) {
  std::size_t width = 4;
  for (const Row& row : rows) width = std::max(width, row.name.size());
  const auto print = [&](const std::string& name, const auto&... cells) {
    std::cout << name << std::string(width - name.size(), ' ');
    ((std::cout << std::setw(12) << cells), ...);
    std::cout << '\n';
  };
  print("NAME", "PID", "STATE", "RESIDENT", "UNPAUSABLE", "PAUSED", "HOST", "DISK");
  for (const Row& row : rows) {
    print(row.name, row.pid, row.state, format_size(row.resident), format_size(row.unpausable),
          format_size(row.paused), format_size(row.host), format_size(row.disk));
  }
}

}  // namespace

int list_programs(Arguments arguments) {
  const bool as_json = arguments.size() == 1 && arguments[0] == std::string_view{"--json"};
  if (!arguments.empty() && !as_json) throw UsageError{"ps takes only --json"};
  std::vector<Row> rows;
  for (const Process& process : survey_processes()) rows.emplace_back(process);
  std::ranges::sort(rows, {}, [](const Row& row) { return std::tie(row.name, row.pid); });
  as_json ? print_json(rows) : print_table(rows);
  return 0;
}

}  // namespace vmm::run
