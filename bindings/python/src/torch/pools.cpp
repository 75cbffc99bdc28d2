#include "pools.hpp"

#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "routing.hpp"

namespace vmm::torch {
namespace {

unsigned long long pools_made = 0;

/// By device, tag and marking.
using TagPools = std::map<std::tuple<int, std::string, Marking>, Pools>;

TagPools& tag_pools() {
  static auto* pools = new TagPools;
  return *pools;
}

/// By device, tag, and the pools of the captures.
auto& pools_of_graphs = *new std::map<std::tuple<int, std::string, std::vector<PoolId>>, Pools>;

}  // namespace

PoolId Pools::for_size(std::size_t size) {
  std::optional<PoolId>& id = ids_[size <= largest_small_size ? 0 : 1];
  if (!id) {
    const PoolId fresh{0, first_id_ + pools_made++};
    static_cast<void>(library->create_pool(device_, fresh));
    id = fresh;
  }
  return *id;
}

std::vector<PoolId> Pools::ids() const {
  std::vector<PoolId> made;
  for (const std::optional<PoolId>& id : ids_) {
    if (id) made.push_back(*id);
  }
  return made;
}

void Pools::retire(PoolId id) {
  for (std::optional<PoolId>& own : ids_) {
    if (own != id) continue;
    end_own_routings();
    library->release_pool(device_, id);
    own.reset();
  }
}

void Pools::retire_all() {
  for (const PoolId& id : ids()) retire(id);
}

Pools& pools_of_tag(int device, std::string_view tag, Marking marking) {
  const std::tuple key{device, std::string{tag}, marking};
  return tag_pools().try_emplace(key, device, first_tag_pool).first->second;
}

Pools& pools_inside_capture(int device, std::string_view tag) {
  const std::tuple key{device, std::string{tag}, other_pools(device)};
  return pools_of_graphs.try_emplace(key, device, first_scope_pool).first->second;
}

void retire_pools_of_dead_graphs() {
  for (auto& [key, pools] : pools_of_graphs) {
    const auto& [device, tag, owners] = key;
    // With no owner, the capture began before the allocator was wrapped.
    if (owners.empty() || pools.ids().empty()) continue;
    if (!library->is_any_pool_in_use(device, owners)) pools.retire_all();
  }
}

bool has_tag_pools() { return !tag_pools().empty(); }

std::vector<std::pair<PoolId, bool>> current_tag_pools() {
  std::vector<std::pair<PoolId, bool>> all;
  for (const auto& [key, pools] : tag_pools()) {
    const int device = std::get<int>(key);
    for (const PoolId& id : pools.ids()) all.emplace_back(id, !other_pools(device).empty());
  }
  return all;
}

std::vector<PoolId> tag_pools_with(Marking marking) {
  std::vector<PoolId> found;
  for (const auto& [key, pools] : tag_pools()) {
    if (std::get<Marking>(key) != marking) continue;
    for (const PoolId& id : pools.ids()) found.push_back(id);
  }
  return found;
}

void retire_tag_pool(PoolId id) {
  for (auto& entry : tag_pools()) entry.second.retire(id);
}

}  // namespace vmm::torch
