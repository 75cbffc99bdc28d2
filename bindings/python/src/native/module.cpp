// The module vmm._native. vmm/_native.pyi lists what it has.

#include <cstddef>
#include <string>

#include "arena.hpp"
#include "finishing.hpp"
#include "quota.hpp"
#include "signals.hpp"
#include "transfer.hpp"
#include "warnings.hpp"

namespace vmm::python {
namespace {

int gpu_count() { return ask<int>(vmm_gpu_count); }

std::size_t parse_size(const std::string& text) {
  return ask<std::size_t>(vmm_parse_size, text.c_str());
}

double parse_duration(const std::string& text) {
  return ask<double>(vmm_parse_duration, text.c_str());
}

std::string format_size(std::size_t bytes) {
  Handle<char, vmm_text_destroy> text;
  acquire(text, vmm_format_size, bytes);
  return text.get();
}

void define_native(PyObject* module) {
  load_error_classes();
  check(vmm_check_version(VMM_HEADER_VERSION));  // The process may have had another libvmm.
  load_signal_functions();
  load_thread_starter();
  collect_failures();
  add_functions(module, {bind<vmm_built_backend>("built_backend"), bind<gpu_count>("gpu_count"),
                         bind<parse_size>("parse_size"), bind<parse_duration>("parse_duration"),
                         bind<format_size>("format_size"), bind<check>("check")});
  for (const auto define :
       {define_quota, define_arena, define_device, define_buffer, define_growable, define_sharing,
        define_tags, define_pausing, define_offloading, define_group, define_residency,
        define_streaming, define_transfer, define_process}) {
    define(module);
  }
}

}  // namespace
}  // namespace vmm::python

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
PyMODINIT_FUNC PyInit__native() {
  return vmm::python::create_module("vmm._native", vmm::python::define_native);
}
