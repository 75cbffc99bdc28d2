#pragma once

// The arguments and results that all calls which pause, resume or offload have.

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "handles.hpp"
#include "vmm/pause_options.hpp"
#include "vmm/report.hpp"

namespace vmm::c {

template <class T>
std::span<const T> array_of(const T* items, std::size_t count, const char* name) {
  if (count != 0) required(items, name);
  return {items, count};
}

inline std::vector<ByteRange> ranges_of(const vmm_range* ranges, std::size_t count,
                                        const char* name) {
  std::vector<ByteRange> converted;
  for (const vmm_range& range : array_of(ranges, count, name)) {
    converted.push_back({range.data, range.size});
  }
  return converted;
}

/// `given` is the options of a pause or of a resume.
inline std::function<void()> confirm_of(const auto& given) {
  if (given.confirm == nullptr) return {};
  return [given] { check_callback(given.confirm(given.user), "confirm"); };
}

/// `given` is the options of a pause, or an arena's hooks.
inline std::function<std::vector<ByteRange>()> find_unused_of(const auto& given) {
  if (given.find_unused == nullptr) return {};
  return [given] {
    const vmm_range* ranges = nullptr;
    std::size_t count = 0;
    check_callback(given.find_unused(&ranges, &count, given.user), "find_unused");
    return ranges_of(ranges, count, "find_unused's array");
  };
}

inline PauseOptions pause_options_of(const vmm_pause_options* options) {
  const vmm_pause_options given = read_struct(options);
  PauseOptions converted{.find_unused = find_unused_of(given), .confirm = confirm_of(given)};
  if (given.overrides_contents) {
    converted.contents = enum_of(given.contents, Contents::poison, "contents");
  }
  return converted;
}

inline vmm_report report_of(const Report& r) {
  return vmm_report{sizeof(vmm_report), r.released_bytes, r.restored_bytes, r.kept_bytes,
                    r.saved_bytes,      r.loaded_bytes,   r.hoarded_bytes,  r.offloaded_bytes,
                    r.wait_seconds,     r.scan_seconds,   r.pin_seconds,    r.copy_seconds,
                    r.map_seconds,      r.total_seconds};
}

template <class Handle, class Use>
vmm_status run_reporting(Handle* handle, vmm_report* report, Use use) {
  if (report == nullptr) return run(handle, use);
  return produce_struct(report, [&] { return report_of(with(handle, use)); });
}

}  // namespace vmm::c
