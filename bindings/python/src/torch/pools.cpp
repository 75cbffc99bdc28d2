#include "pools.hpp"

#include <map>
#include <string>
#include <utility>

#include "routing.hpp"

namespace vmm::torch {
namespace {

/// The largest tensor that PyTorch puts in a small segment.
constexpr std::size_t largest_small_size = std::size_t{1} << 20U;

unsigned long long pools_made = 0;

std::map<std::pair<int, std::string>, Pools>& tag_pools() {
  static auto* pools = new std::map<std::pair<int, std::string>, Pools>;
  return *pools;
}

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

Pools& pools_of_tag(int device, std::string_view tag) {
  return tag_pools().try_emplace({device, std::string{tag}}, device, first_tag_pool).first->second;
}

bool has_tag_pools() { return !tag_pools().empty(); }

std::vector<PoolId> current_tag_pools() {
  std::vector<PoolId> all;
  for (const auto& entry : tag_pools()) {
    for (const PoolId& id : entry.second.ids()) all.push_back(id);
  }
  return all;
}

void retire_tag_pool(PoolId id) {
  for (auto& entry : tag_pools()) entry.second.retire(id);
}

}  // namespace vmm::torch
