#pragma once

#include <functional>
#include <system_error>
#include <thread>
#include <utility>

#include "vmm/error.hpp"

namespace vmm::detail {

inline std::thread start_thread(std::function<void()> body) {
  try {
    return std::thread{std::move(body)};
  } catch (const std::system_error& error) {
    fail_system(error.code().value(), "start a thread");
  }
}

}  // namespace vmm::detail
