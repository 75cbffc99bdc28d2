#pragma once

// The structs and arrays of vmm.h that several files convert.

#include <cstddef>
#include <string>
#include <vector>

#include "common/convert.hpp"
#include "errors.hpp"
#include "vmm.h"

namespace vmm::python {

/// A struct that is zero apart from `struct_size`.
template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

/// From an iterable of pairs. `name` is for the error.
inline std::vector<vmm_range> ranges_of(const Ref& pairs, const char* name) {
  std::vector<vmm_range> ranges;
  for_each_item(pairs ? pairs.get() : Py_None, [&](PyObject* item) {
    const auto pair = from_python<std::vector<std::size_t>>(item);
    if (pair.size() != 2) refuse_argument(name + std::string(" must give (address, size) pairs"));
    ranges.push_back({reinterpret_cast<const void*>(pair[0]), pair[1]});
  });
  return ranges;
}

/// From a null-terminated array.
inline std::vector<std::string> names_in(const char* const* array) {
  std::vector<std::string> names;
  for (; *array != nullptr; ++array) names.emplace_back(*array);
  return names;
}

inline Ref dictionary_of(const vmm_report& report) {
  return dictionary_of({{"released_bytes", report.released_bytes},
                        {"restored_bytes", report.restored_bytes},
                        {"kept_bytes", report.kept_bytes},
                        {"saved_bytes", report.saved_bytes},
                        {"loaded_bytes", report.loaded_bytes},
                        {"hoarded_bytes", report.hoarded_bytes},
                        {"offloaded_bytes", report.offloaded_bytes},
                        {"wait_seconds", report.wait_seconds},
                        {"scan_seconds", report.scan_seconds},
                        {"pin_seconds", report.pin_seconds},
                        {"copy_seconds", report.copy_seconds},
                        {"map_seconds", report.map_seconds},
                        {"total_seconds", report.total_seconds}});
}

/// Runs a function of vmm.h whose last parameter is a report.
template <class Function, class... Arguments>
Ref run_reporting(Function function, Arguments... arguments) {
  auto report = sized<vmm_report>();
  run([&] { return function(arguments..., &report); });
  return dictionary_of(report);
}

}  // namespace vmm::python
