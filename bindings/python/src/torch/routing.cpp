#include "routing.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "interpreter.hpp"

namespace vmm::torch {
namespace {

struct Routing {
  int device;
  PoolId pool;

  friend bool operator==(const Routing&, const Routing&) = default;
};

struct OtherRouting {
  Routing routing;
  Filter filter;
  std::uint64_t serial;
};

// Never destroyed, because PyTorch's static objects still call its allocator at exit.
std::vector<Routing>& own_routings = *new std::vector<Routing>;
std::vector<OtherRouting>& other_routings = *new std::vector<OtherRouting>;
std::uint64_t last_serial = 0;

thread_local RoutedAllocation* routed_now = nullptr;

}  // namespace

std::uint64_t next_serial() { return ++last_serial; }

RoutedAllocation::RoutedAllocation(int device, PoolId pool, std::uint64_t scope_serial)
    : device_(device), pool_(pool), scope_serial_(scope_serial), outer_(routed_now) {
  if (std::ranges::find(own_routings, Routing{device, pool}) == own_routings.end()) {
    own_routings.reserve(own_routings.size() + 1);
    library->original().begin_routing(library->allocator(), static_cast<DeviceIndex>(device), pool,
                                      [pool](Stream stream) { return takes(pool, stream); });
    own_routings.push_back({device, pool});
  }
  routed_now = this;
}

RoutedAllocation::~RoutedAllocation() { routed_now = outer_; }

// PyTorch asks on every thread that allocates. One with a routed allocation holds the state's lock.
bool RoutedAllocation::takes(PoolId pool, Stream stream) {
  RoutedAllocation* routed = routed_now;
  if (routed == nullptr || routed->pool_ != pool) return false;
  routed->taken_ = std::ranges::none_of(other_routings, [&](const OtherRouting& other) {
    return other.routing.device == routed->device_ && other.serial > routed->scope_serial_ &&
           other.filter(stream);
  });
  return routed->taken_;
}

bool end_own_routings() {
  const std::vector<Routing> ended = std::exchange(own_routings, {});
  for (const auto& [device, pool] : ended) {
    library->original().end_routing(library->allocator(), static_cast<DeviceIndex>(device), pool);
    library->release_pool(device, pool);  // The routing had a reference of its own.
  }
  return !ended.empty();
}

void begin_other_routing(DeviceIndex device, PoolId pool, Filter filter) {
  library->original().begin_routing(library->allocator(), device, pool, filter);
  other_routings.push_back({{device, pool}, std::move(filter), next_serial()});
}

void end_other_routing(DeviceIndex device, PoolId pool) {
  library->original().end_routing(library->allocator(), device, pool);
  const auto ended =
      std::ranges::find(other_routings, Routing{device, pool}, &OtherRouting::routing);
  if (ended != other_routings.end()) other_routings.erase(ended);
}

std::vector<PoolId> other_pools(int device) {
  const auto lock = lock_state();
  std::vector<PoolId> pools;
  for (const OtherRouting& other : other_routings) {
    if (other.routing.device == device) pools.push_back(other.routing.pool);
  }
  return pools;
}

}  // namespace vmm::torch
