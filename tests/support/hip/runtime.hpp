#pragma once

#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <catch2/catch_test_macros.hpp>
#include <stdexcept>
#include <string>

#include "stand_ins/hip/controls.hpp"

namespace vmm::test {

inline void expect_hip(hipError_t result, const char* call) {
  if (result == hipSuccess) return;
  static_cast<void>(hipGetLastError());
  throw std::runtime_error{call + (": " + std::string{hipGetErrorName(result)})};
}

/// Major * 100 + minor, of the runtime that is loaded; 0 if it will not say.
inline int rocm_version() {
  int version = 0;
  static_cast<void>(hipRuntimeGetVersion(&version));
  return version / 10'000'000 * 100 + version / 100'000 % 100;
}

/// Null on a real runtime.
inline stand_in::Controls* find_stand_in() {
  return static_cast<stand_in::Controls*>(::dlsym(RTLD_DEFAULT, stand_in::controls_symbol));
}

/// Skips the test on a real runtime.
inline stand_in::Controls& require_stand_in() {
  if (find_stand_in() == nullptr) SKIP("it needs the stand-in runtime");
  return *find_stand_in();
}

/// For a `Child`'s environment.
inline std::string stand_in_profile(const std::string& version) {
  return stand_in::profile_variable + ("=" + version);
}

}  // namespace vmm::test
