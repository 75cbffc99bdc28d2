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

const char* built_backend() { return vmm_built_backend(); }

int gpu_count() { return ask<int>(vmm_gpu_count); }

std::size_t parse_size(const std::string& text) {
  return ask<std::size_t>(vmm_parse_size, text.c_str());
}

Ref make_module() {
  static PyMethodDef functions[] = {bind<built_backend>("built_backend"),
                                    bind<gpu_count>("gpu_count"),
                                    bind<parse_size>("parse_size"),
                                    bind<check>("check"),
                                    {}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT,
                                "vmm._native",
                                nullptr,
                                -1,
                                functions,
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr};
  load_error_classes();
  load_signal_functions();
  load_thread_starter();
  collect_failures();
  Ref module = checked(PyModule_Create(&definition));
  for (const auto define : {define_quota, define_arena, define_device, define_buffer,
                            define_growable, define_sharing, define_tags, define_pausing,
                            define_group, define_residency, define_transfer, define_process}) {
    define(module.get());
  }
  return module;
}

}  // namespace
}  // namespace vmm::python

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
PyMODINIT_FUNC PyInit__native() {
  vmm::python::Ref module;
  vmm::python::attempt([&] { module = vmm::python::make_module(); });
  return module.release();
}
