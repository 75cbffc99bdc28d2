// `vmm top`

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdint>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "command/commands.hpp"
#include "command/options.hpp"
#include "command/table.hpp"

namespace vmm::run {
namespace {

/// A line for each GPU.
std::vector<std::string> summary_of(const std::vector<Report>& reports) {
  struct Sums {
    std::uint64_t resident = 0, paused = 0, wanted = 0;
  };
  std::map<std::string, Sums> by_gpu;
  for (const Report& report : reports) {
    for (const GpuReport& gpu : report.gpus) {
      Sums& sums = by_gpu[gpu.uuid];
      sums.resident += gpu.resident;
      sums.paused += gpu.paused;
      sums.wanted += gpu.wanted;
    }
  }
  std::vector<std::string> lines;
  lines.reserve(by_gpu.size());
  for (const auto& [uuid, sums] : by_gpu) {
    lines.push_back(uuid + ": " + format_size(sums.resident) + " resident, " +
                    format_size(sums.paused) + " paused, " + format_size(sums.wanted) +
                    " waited for");
  }
  return lines;
}

/// It changes no mode of the terminal, so any signal can end the command.
void draw(const std::vector<std::string>& lines) {
  winsize size{};
  ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  // The last row is left for the cursor, or the heading would scroll away.
  const std::size_t room = size.ws_row > 2 ? size.ws_row - 1U : lines.size();
  const std::size_t shown = lines.size() <= room ? lines.size() : room - 1;
  std::string frame = "\x1b[H\x1b[J\x1b[?7l";  // Go to the top, erase, and do not wrap lines.
  for (std::size_t i = 0; i < shown; ++i) frame.append(lines[i]).push_back('\n');
  if (shown < lines.size()) frame += "and " + std::to_string(lines.size() - shown) + " more\n";
  std::cout << frame + "\x1b[?7h";
}

void show_once() {
  const std::vector<Report> reports = report_on_all();
  std::vector<std::string> lines = summary_of(reports);
  for (std::string& line : table_of(reports)) lines.push_back(std::move(line));
  if (::isatty(STDOUT_FILENO) != 0) return draw(lines);
  for (const std::string& line : lines) std::cout << line << '\n';
  std::cout << '\n';
}

}  // namespace

int show_live_view(Arguments arguments) {
  Duration interval = std::chrono::seconds{1};
  std::optional<int> count;
  const auto take_interval = [&](const std::string& text) {
    interval = parse_duration(text);
    if (interval < std::chrono::milliseconds{10} || interval == forever)
      throw std::invalid_argument{"it must be a time of 10ms or more"};
  };
  const auto take_count = [&](const std::string& text) {
    count = parse_integer(text);
    if (count < 1) throw std::invalid_argument{"it must be 1 or more"};
  };
  const Options options{.values = {{"--interval", take_interval}, {"--count", take_count}}};
  if (!options.take_from_anywhere(arguments).empty()) throw UsageError{"top takes only options"};

  while (true) {
    show_once();
    if (!std::cout.flush() || (count && --*count == 0)) return 0;
    std::this_thread::sleep_for(interval);
  }
}

}  // namespace vmm::run
