#include "common/cuda_devices.hpp"

#include <array>
#include <iostream>
#include <string>

#include "command/commands.hpp"
#include "command/original_libraries.hpp"

namespace vmm::run {
namespace {

/// Returns the driver's result, or -1 if it has no such function.
template <class... Parameters>
int call_driver(const char* name, Parameters... arguments) {
  static void* const driver = ::dlopen(find_driver().c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* function = driver != nullptr ? ::dlsym(driver, name) : nullptr;
  return function != nullptr ? reinterpret_cast<int (*)(Parameters...)>(function)(arguments...)
                             : -1;
}

}  // namespace

int print_cuda_devices() {
  constexpr int no_device = 100;  // CUDA_ERROR_NO_DEVICE
  constexpr unsigned most_seconds = 60;
  ::alarm(most_seconds);
  int count = 0;
  const int result = call_driver("cuInit", 0U);
  if (result != no_device && (result != 0 || call_driver("cuDeviceGetCount", &count) != 0))
    return 1;
  std::string line;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    std::array<char, 16> bytes{};
    if (call_driver("cuDeviceGetUuid_v2", bytes.data(), ordinal) != 0) return 1;
    line.append(uuid_from(bytes).view()).push_back(' ');
  }
  std::cout << line << '\n';
  return 0;
}

}  // namespace vmm::run
