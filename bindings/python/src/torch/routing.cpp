#include "routing.hpp"

#include <algorithm>
#include <utility>
#include <vector>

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

thread_local Route* current_route = nullptr;

}  // namespace

std::uint64_t next_serial() { return ++last_serial; }

Route::Route(int device, PoolId pool, std::uint64_t since)
    : device_(device), pool_(pool), since_(since), outer_(current_route) {
  if (std::ranges::find(own_routings, Routing{device, pool}) == own_routings.end()) {
    own_routings.reserve(own_routings.size() + 1);
    library->original().begin_routing(library->allocator(), static_cast<DeviceIndex>(device), pool,
                                      [pool](Stream stream) { return takes(pool, stream); });
    own_routings.push_back({device, pool});
  }
  current_route = this;
}

Route::~Route() { current_route = outer_; }

// PyTorch asks on every thread that allocates. One that has a route holds the state's lock.
bool Route::takes(PoolId pool, Stream stream) {
  Route* route = current_route;
  if (route == nullptr || route->pool_ != pool) return false;
  route->taken_ = std::ranges::none_of(other_routings, [&](const OtherRouting& other) {
    return other.routing.device == route->device_ && other.serial > route->since_ &&
           other.filter(stream);
  });
  return route->taken_;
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

bool has_other_routings() { return !other_routings.empty(); }

}  // namespace vmm::torch
