#pragma once

// The table of `vmm ps` and `vmm top`.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#include "command/report.hpp"
#include "common/text.hpp"
#include "vmm/size.hpp"

namespace vmm::run {

/// Such as "0.4s", "2m05s" or "1h30m".
inline std::string format_duration(Duration duration) {
  const long tenths = duration / std::chrono::milliseconds{100};
  const long seconds = tenths / 10;
  const long minutes = seconds / 60;
  if (minutes == 0) return std::to_string(seconds) + '.' + std::to_string(tenths % 10) + 's';
  if (minutes < 60) return std::to_string(minutes) + 'm' + padded_number(seconds % 60, 2) + 's';
  return std::to_string(minutes / 60) + 'h' + padded_number(minutes % 60, 2) + 'm';
}

/// "GPU-" and eight digits, as `nvidia-smi -L` begins it. Numbers differ between processes.
inline std::string short_uuid(const std::string& uuid) { return uuid.substr(0, 12); }

inline std::vector<std::string> cells_of(const Report& report) {
  std::string gpus;
  for (const GpuReport& gpu : report.gpus) gpus += (gpus.empty() ? "" : ",") + short_uuid(gpu.uuid);
  const std::string state{report.is_partial && report.state == "asleep" ? "partial" : report.state};
  return {report.name,
          report.pid ? std::to_string(*report.pid) : "-",
          gpus.empty() ? "-" : gpus,
          state + (report.is_held ? ",held" : ""),
          std::to_string(report.priority),
          report.limit == unlimited ? "-" : format_size(report.limit),
          format_size(report.sum(&GpuReport::resident)),
          format_size(report.sum(&GpuReport::unpausable)),
          format_size(report.sum(&GpuReport::paused)),
          format_size(report.sum(&GpuReport::offloaded)),
          format_size(report.host),
          format_size(report.disk),
          format_duration(report.waited + report.current_wait),
          std::to_string(report.sleeps),
          std::to_string(report.turns)};
}

/// The names are aligned on the left, and all else on the right.
inline std::vector<std::string> table_of(const std::vector<Report>& reports) {
  std::vector<std::vector<std::string>> rows{{"NAME", "PID", "GPU", "STATE", "PRIORITY", "LIMIT",
                                              "RESIDENT", "UNPAUSABLE", "PAUSED", "OFFLOADED",
                                              "HOST", "DISK", "WAITED", "SLEEPS", "TURNS"}};
  for (const Report& report : reports) rows.push_back(cells_of(report));
  std::vector<std::string> lines(rows.size());
  for (std::size_t column = 0; column < rows.front().size(); ++column) {
    std::size_t width = 0;
    for (const auto& row : rows) width = std::max(width, count_characters(row.at(column)));
    for (std::size_t line = 0; line < lines.size(); ++line) {
      const std::string& cell = rows[line][column];
      const std::string padding(width - count_characters(cell), ' ');
      if (column == 0) {
        lines[line].append(cell).append(padding);
      } else {
        lines[line].append("  ").append(padding).append(cell);
      }
    }
  }
  return lines;
}

}  // namespace vmm::run
