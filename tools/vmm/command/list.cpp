// `vmm ps`

#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "command/commands.hpp"
#include "command/report.hpp"
#include "command/table.hpp"
#include "vmm/detail/base/json.hpp"

namespace vmm::run {
namespace {

using detail::json_string;
using detail::JsonList;

std::string json_of_limit(std::uint64_t limit) {
  return limit == unlimited ? "null" : std::to_string(limit);
}

std::string json_of(const GpuReport& gpu) {
  return JsonList{}
      .add("uuid", json_string(gpu.uuid))
      .add("limit_bytes", json_of_limit(gpu.limit))
      .add("resident_bytes", gpu.resident)
      .add("unpausable_bytes", gpu.unpausable)
      .add("paused_bytes", gpu.paused)
      .add("offloaded_bytes", gpu.offloaded)
      .add("wanted_bytes", gpu.wanted)
      .object();
}

std::string json_of(const Report& report) {
  JsonList gpus;
  for (const GpuReport& gpu : report.gpus) gpus.add(json_of(gpu));
  return JsonList{}
      .add("name", json_string(report.name))
      .add("pid", report.pid ? std::to_string(*report.pid) : "null")
      .add("id", json_string(report.id))
      .add("state", json_string(report.state))
      .add("partial", report.is_partial ? "true" : "false")
      .add("held", report.is_held ? "true" : "false")
      .add("priority", std::to_string(report.priority))
      .add("limit_bytes", json_of_limit(report.limit))
      .add("resident_bytes", report.sum(&GpuReport::resident))
      .add("unpausable_bytes", report.sum(&GpuReport::unpausable))
      .add("paused_bytes", report.sum(&GpuReport::paused))
      .add("offloaded_bytes", report.sum(&GpuReport::offloaded))
      .add("overflow_bytes", report.overflow)
      .add("host_bytes", report.host)
      .add("disk_bytes", report.disk)
      .add("waited_seconds", seconds_text(report.waited + report.current_wait))
      .add("sleeps", report.sleeps)
      .add("turns", report.turns)
      .add("gpus", gpus.array())
      .object();
}

void print_json(const std::vector<Report>& reports) {
  std::cout << '[';
  for (const Report& report : reports) {
    std::cout << (&report == reports.data() ? "\n  " : ",\n  ") << json_of(report);
  }
  std::cout << (reports.empty() ? "]\n" : "\n]\n");
}

}  // namespace

int list_programs(Arguments arguments) {
  const bool as_json = arguments.size() == 1 && arguments[0] == std::string_view{"--json"};
  if (!arguments.empty() && !as_json) throw UsageError{"ps takes only --json"};
  if (as_json) {
    print_json(report_on_all());
  } else {
    for (const std::string& line : table_of(report_on_all())) std::cout << line << '\n';
  }
  return 0;
}

}  // namespace vmm::run
