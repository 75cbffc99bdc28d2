// `vmm metrics` prints Prometheus's text format, version 0.0.4.

#include <cstdint>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "command/commands.hpp"
#include "command/report.hpp"

namespace vmm::run {
namespace {

/// The value has no control characters, so only quotes and backslashes need an escape.
std::string label(std::string_view key, std::string_view value) {
  std::ostringstream text;
  text << key << '=' << std::quoted(value);
  return text.str();
}

class MetricsPrinter {
 public:
  void print_all() {
    print_states();
    of_processes("vmm_partial", "1 if it sleeps but has kept memory that it could give.",
                 &Report::is_partial);
    of_processes("vmm_held", "1 if it is held asleep.", &Report::is_held);
    of_processes("vmm_priority", "Its priority.", &Report::priority);
    of_gpus("vmm_resident_bytes", "On the GPU, without the context.", &GpuReport::resident);
    of_gpus("vmm_unpausable_bytes", "Resident, and left there by a sleep.", &GpuReport::unpausable);
    of_gpus("vmm_paused_bytes", "Given back, and needed again by a wake.", &GpuReport::paused);
    of_gpus("vmm_offloaded_bytes", "In host memory, at its own addresses.", &GpuReport::offloaded);
    of_gpus("vmm_wanted_bytes", "What it is waiting for.", &GpuReport::wanted);
    of_gpus("vmm_limit_bytes", "Shared by the processes of its program.", &GpuReport::limit);
    of_processes("vmm_overflow_bytes", "The most that its program may offload from each GPU.",
                 &Report::overflow);
    of_processes("vmm_host_bytes", "Backups in host memory.", &Report::host);
    of_processes("vmm_disk_bytes", "Backups on disk.", &Report::disk);
    of_processes("vmm_current_wait_seconds", "How long it has been waiting for room, or 0.",
                 &Report::current_wait);
    of_processes("vmm_waited_seconds_total", "Time in waits for room that have ended.",
                 &Report::waited);
    of_processes("vmm_sleeps_total", "Sleeps, whole or partial.", &Report::sleeps);
    of_processes("vmm_turns_total", "Times it got memory after waiting for it.", &Report::turns);
    of_processes("vmm_given_bytes_total", "Given back by sleeps.", &Report::bytes_given);
    of_processes("vmm_restored_bytes_total", "Brought back by wakes.", &Report::bytes_restored);
    of_processes("vmm_moved_bytes_total", "Moved between a GPU and its overflow.",
                 &Report::bytes_moved);
  }

 private:
  static void print_header(std::string_view metric, std::string_view help) {
    std::cout << "# HELP " << metric << ' ' << help << "\n# TYPE " << metric
              << (metric.ends_with("_total") ? " counter\n" : " gauge\n");
  }

  static std::string text_of(Duration duration) { return seconds_text(duration); }
  static std::string text_of(auto number) { return std::to_string(number); }

  /// Processes of different containers can have one name and one process id, but not one `id`.
  static void print_sample(std::string_view metric, const Report& report,
                           const std::string& further_label, const std::string& value) {
    std::cout << metric << '{' << label("name", report.name) << ',' << label("id", report.id)
              << (further_label.empty() ? "" : ",") << further_label << "} " << value << '\n';
  }

  void print_states() const {
    print_header("vmm_state", "1 for the state that the process is in, and 0 for the others.");
    for (const Report& report : reports_) {
      for (const char* state : {"awake", "waking", "asleep", "deep", "waiting", "stopped"}) {
        print_sample("vmm_state", report, label("state", state), text_of(report.state == state));
      }
    }
  }

  template <class Value>
  void of_processes(std::string_view metric, std::string_view help, Value Report::* value) const {
    print_header(metric, help);
    for (const Report& report : reports_) print_sample(metric, report, "", text_of(report.*value));
  }

  void of_gpus(std::string_view metric, std::string_view help,
               std::uint64_t GpuReport::* bytes) const {
    print_header(metric, help);
    for (const Report& report : reports_) {
      for (const GpuReport& gpu : report.gpus) {
        if (gpu.*bytes == unlimited) continue;
        print_sample(metric, report, label("gpu", gpu.uuid), text_of(gpu.*bytes));
      }
    }
  }

  const std::vector<Report> reports_ = report_on_all();
};

}  // namespace

int print_metrics(Arguments arguments) {
  if (!arguments.empty()) throw UsageError{"metrics takes no arguments"};
  MetricsPrinter{}.print_all();
  return 0;
}

}  // namespace vmm::run
