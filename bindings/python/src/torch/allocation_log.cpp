#include "allocation_log.hpp"

#include <atomic>
#include <mutex>
#include <unordered_map>

namespace vmm::torch {
namespace {

std::atomic<std::uint64_t> allocations = 0;
std::atomic<std::uint64_t> allocations_in_scopes = 0;
std::atomic<Logging> logging_now = Logging::off;

std::mutex log_mutex;
/// Never destroyed, because PyTorch's static objects still allocate at exit.
auto& numbers_of_blocks = *new std::unordered_map<const void*, std::uint64_t>;

}  // namespace

void log_allocation(const void* block) {
  const std::uint64_t number = ++allocations;
  if (logging_now == Logging::off) return;
  const std::lock_guard lock{log_mutex};
  numbers_of_blocks[block] = number;
}

std::uint64_t allocation_count() noexcept { return allocations; }

void count_allocation_in_scope() noexcept { ++allocations_in_scopes; }

std::uint64_t allocation_count_in_scopes() noexcept { return allocations_in_scopes; }

void set_logging(Logging logging) {
  const std::lock_guard lock{log_mutex};
  logging_now = logging;
  if (logging == Logging::off) numbers_of_blocks.clear();
}

std::uint64_t allocation_number_of(const void* block) {
  const std::lock_guard lock{log_mutex};
  const auto found = numbers_of_blocks.find(block);
  return found != numbers_of_blocks.end() ? found->second : 0;
}

}  // namespace vmm::torch
