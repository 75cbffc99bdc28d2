#include "scope.hpp"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <ranges>
#include <string_view>
#include <unordered_map>

#include "interpreter.hpp"
#include "routing.hpp"
#include "tags.hpp"
#include "workspaces.hpp"

namespace vmm::torch {
namespace {

using Kind = Scope::Kind;
using Threads = Scope::Threads;

/// In place of a tag, none of which holds a null character.
constexpr std::string_view plain_memory{"\0", 1};

/// Oldest first. Never destroyed, because PyTorch's static objects still allocate at exit.
std::vector<std::shared_ptr<Scope>>& open_scopes = *new std::vector<std::shared_ptr<Scope>>;
/// Its size, so that an allocation outside all scopes takes no lock.
std::atomic<std::size_t> open_count = 0;

/// The thread that each block which could be a workspace was last handed to, while scopes are open.
auto& makers = *new std::unordered_map<const void*, std::thread::id>;

/// The scope whose settings the preload library has for this thread.
thread_local std::shared_ptr<Scope> applied;

template <class Test>
std::shared_ptr<Scope> newest(Test test) {
  for (const std::shared_ptr<Scope>& scope : std::views::reverse(open_scopes)) {
    if (test(*scope)) return scope;
  }
  return nullptr;
}

/// Locks the state, and tells which scopes are the caller's own.
class Caller {
 public:
  Caller() {
    if (!newest(
            [&](const Scope& scope) { return scope.thread == thread_ && scope.follows_task; })) {
      return;
    }
    lock_.unlock();
    scopes_of_task_ = scopes_of_task();
    lock_ = lock_state();
  }

  [[nodiscard]] bool owns(const Scope& scope) const {
    return scope.thread == thread_ &&
           (!scope.follows_task ||
            std::ranges::find(scopes_of_task_, scope.serial) != scopes_of_task_.end());
  }

  void apply_settings() const {
    std::shared_ptr<Scope> wanted = newest([&](const Scope& scope) { return owns(scope); });
    if (wanted && wanted->settings.exchange == nullptr) wanted = nullptr;
    if (wanted == applied) return;
    if (applied) applied->settings.exchange(applied->settings.values.data());
    applied = std::move(wanted);
    if (applied) applied->settings.exchange(applied->settings.values.data());
  }

 private:
  std::unique_lock<std::recursive_mutex> lock_ = lock_state();
  std::thread::id thread_ = std::this_thread::get_id();
  std::vector<std::uint64_t> scopes_of_task_;
};

Destination destination_in(const std::shared_ptr<Scope>& scope) {
  Destination destination;
  destination.device = scope->device;
  destination.scope = scope;
  destination.pools = scope->pools;
  destination.scope_serial = scope->kind == Kind::capture ? 0 : scope->serial;
  if (scope->kind == Kind::region || scope->kind == Kind::capture) {
    destination.tag = scope->tag.c_str();
  }
  return destination;
}

/// A program can change the preload library's settings inside a region of the drop-in.
void follow_settings(Destination& destination) {
  const Scope& scope = *destination.scope;
  if (scope.kind != Kind::region || scope.settings.tag == nullptr || scope.inside_capture) return;
  destination.tag = scope.settings.tag(destination.device);
  if (destination.tag == nullptr) {
    destination.pools = nullptr;
  } else if (destination.tag != scope.tag || destination.device != scope.device) {
    destination.pools = &pools_of_tag(destination.device, destination.tag);
  }
}

bool is_in_plain_segment(const Scope& scope, const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const auto after = scope.plain_segments.upper_bound(address);
  return after != scope.plain_segments.begin() &&
         address - std::prev(after)->first < std::prev(after)->second;
}

void withdraw_plain_workspaces(const Scope& scope) {
  withdraw_workspaces_on(scope.device, [&](Stream stream, const DataPtr& workspace) {
    return !can_be_captured(stream) && is_in_plain_segment(scope, workspace.data);
  });
}

/// Those of the scope's thread go at once. Other threads may be in the middle of a product, so
/// theirs go with the tag's last scope.
void withdraw_tagged_workspaces(const Scope& scope) {
  const std::vector<const void*> addresses = workspace_addresses();
  std::unordered_set<const void*> own;
  bool was_last_of_tag = false;
  {
    const auto lock = lock_state();
    for (const void* address : addresses) {
      const auto maker = makers.find(address);
      if (maker != makers.end() && maker->second == scope.thread) own.insert(address);
    }
    was_last_of_tag = !newest([&](const Scope& other) {
      return other.pools != nullptr && other.device == scope.device && other.tag == scope.tag;
    });
    if (open_scopes.empty()) makers.clear();
  }
  withdraw_workspaces_on(scope.device, [&](Stream /*stream*/, const DataPtr& workspace) {
    const char* tag = tag_around(scope.device, workspace.data);
    return tag != nullptr && tag == scope.tag && (was_last_of_tag || own.contains(workspace.data));
  });
}

/// Gives back what the scope's pools have cached, and the rest once its tensors have died.
void retire_own_pools(const Scope& scope, Pools& pools) {
  const WithoutGil released;
  const auto lock = lock_state();
  const std::vector<PoolId> ids = pools.ids();
  pools.retire_all();
  if (!other_pools(scope.device).empty()) return;
  for (const PoolId& id : ids) library->original().empty_cache(library->allocator(), id);
}

/// Whether `scope` reports a block that went to `destination`, which is not the scope itself.
bool reports(const Scope& scope, const Destination& destination, int device) {
  if (scope.kind != Kind::region || scope.threads == Threads::own) return false;
  if (scope.device != device) return !destination.scope;
  // On its own thread it is an inner scope's block, or another task's.
  if (scope.thread == std::this_thread::get_id()) return false;
  if (!destination.scope) return true;
  // A region for all threads has taken it. That is no surprise if it lies inside this one.
  const Scope& taker = *destination.scope;
  return taker.thread != std::this_thread::get_id() &&
         (taker.thread != scope.thread || taker.serial < scope.serial);
}

}  // namespace

void open_scope(const std::shared_ptr<Scope>& scope) {
  {
    const auto lock = lock_state();
    scope->thread = std::this_thread::get_id();
    if (scope->kind == Kind::region && scope->inside_capture) {
      scope->pools = &pools_inside_capture(scope->device, scope->tag);
    } else if (scope->kind == Kind::plain && scope->inside_capture) {
      scope->pools = &pools_inside_capture(scope->device, plain_memory);
    } else if (scope->kind == Kind::plain) {
      scope->pools = &scope->own_pools.emplace(scope->device, first_scope_pool);
    } else if (scope->kind != Kind::none) {
      scope->pools = &pools_of_tag(scope->device, scope->tag, scope->marking);
    }
    if (scope->graph_pool && !library->create_pool(scope->device, *scope->graph_pool)) {
      scope->graph_pool.reset();
    }
    // PyTorch asks the newest routing first, and this scope comes before those that are open.
    end_own_routings();
    open_scopes.push_back(scope);
    ++open_count;
    scope->is_open = true;
  }
  Caller{}.apply_settings();
}

void close_scope(const std::shared_ptr<Scope>& scope) {
  {
    const auto lock = lock_state();
    scope->is_open = false;
    open_count -= std::erase(open_scopes, scope);
    end_own_routings();
    if (scope->graph_pool) library->release_pool(scope->device, *scope->graph_pool);
  }
  Caller{}.apply_settings();
  if (scope->kind == Kind::region || scope->kind == Kind::capture) {
    withdraw_tagged_workspaces(*scope);
  } else if (scope->own_pools) {
    withdraw_plain_workspaces(*scope);
    retire_own_pools(*scope, *scope->own_pools);
  }
}

bool is_scope_open(std::uint64_t serial) {
  const auto lock = lock_state();
  return newest([&](const Scope& scope) { return scope.serial == serial; }) != nullptr;
}

void keep_contents_of_open_scopes(int device, std::string_view tag) {
  for (const std::shared_ptr<Scope>& scope : open_scopes) {
    const bool has_tag = scope->kind == Kind::region || scope->kind == Kind::capture;
    if (!has_tag || scope->device != device || scope->tag != tag) continue;
    scope->marking = Marking::keep;
    if (!scope->inside_capture) scope->pools = &pools_of_tag(device, tag, Marking::keep);
  }
}

Destination find_destination() {
  if (open_count == 0 && !applied) return {};
  const int device = library->current_device();
  const Caller caller;
  caller.apply_settings();
  const auto newest_here = [&](auto test) {
    return newest([&](const Scope& scope) { return scope.device == device && test(scope); });
  };
  Destination destination;
  destination.device = device;
  if (const auto own = newest_here([&](const Scope& scope) { return caller.owns(scope); })) {
    destination = destination_in(own);
    if (own == applied) follow_settings(destination);
    return destination;
  }
  if (applied && applied->kind == Kind::region && applied->settings.cover_all_devices &&
      !applied->inside_capture) {
    destination = destination_in(applied);
    destination.device = device;
    follow_settings(destination);
    return destination;
  }
  if (const auto shared = newest_here([](const Scope& s) { return s.threads == Threads::all; })) {
    destination = destination_in(shared);
    destination.scope_serial = 0;  // This thread's own captures and pools come first, however old.
  }
  destination.capture = newest_here([](const Scope& s) { return s.kind == Kind::capture; });
  return destination;
}

void note_block(const Destination& destination, const DataPtr& block, std::size_t size,
                bool was_routed) {
  if (open_count == 0 || (destination.capture && !was_routed)) return;
  const auto lock = lock_state();
  // The sizes of workspaces are set in KiB, and none is tiny.
  if (was_routed && size % 1024 == 0 && size >= 16384)
    makers[block.data] = std::this_thread::get_id();
  if (!was_routed && destination.tag != nullptr)
    destination.scope->possible_escapes.insert(block.data);
  for (const std::shared_ptr<Scope>& scope : open_scopes) {
    if (scope != destination.scope && reports(*scope, destination, block.device)) {
      scope->possible_escapes.insert(block.data);
    }
  }
}

}  // namespace vmm::torch
