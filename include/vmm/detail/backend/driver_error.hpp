#pragma once

#include <cstddef>
#include <string>

#include "vmm/error.hpp"

namespace vmm::detail {

/// Throws for a failed driver call. CUDA and HIP agree on the codes that are told apart here.
[[noreturn]] inline void fail_driver(int code, const char* code_name, const char* call,
                                     std::size_t bytes = 0, Resource memory = Resource::device,
                                     std::size_t available = 0) {
  constexpr int out_of_memory = 2;
  constexpr int stub_library = 34;
  constexpr int no_device = 100;
  constexpr int not_supported = 801;
  constexpr int first_capture_error = 900;
  constexpr int last_capture_error = 908;

  std::string text = call + std::string(" gave ") + (code_name != nullptr ? code_name : "error") +
                     " (" + std::to_string(code) + ")";
  if (code == out_of_memory) throw OutOfMemory(memory, text, bytes, available, code);
  if (bytes != 0) text += " for " + format_size(bytes);
  if (code >= first_capture_error && code <= last_capture_error) {
    fail(Cause::invalid_state, text + ": a graph capture is in progress", code);
  }
  if (code == stub_library) fail(Cause::unavailable, text + ": there is no driver", code);
  if (code == no_device) fail(Cause::unavailable, text + ": there is no device", code);
  fail(code == not_supported ? Cause::unavailable : Cause::driver, text, code);
}

}  // namespace vmm::detail
