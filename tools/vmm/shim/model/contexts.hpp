#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "shim/model/scopes.hpp"

namespace vmm::run {

/// The program's contexts, its references to them, and their access to each other's memory. The
/// driver's own count of a primary context is no use, since an arena adds to it. It is thread-safe.
class Contexts {
 public:
  struct Context {
    enum class Kind {
      primary,
      green,    ///< It is part of the primary context, and holds a reference to it.
      created,  ///< Of `cuCtxCreate`.
    };

    Kind kind;
    int device;
    int references = 1;
  };

  /// For a new context, or another reference to one.
  void retain(CUcontext handle, Context::Kind kind, int device) {
    const std::lock_guard lock{mutex_};
    const auto [entry, is_new] = all_.try_emplace(handle, Context{kind, device});
    if (!is_new) ++entry->second.references;
  }

  void release(CUcontext handle) {
    const std::lock_guard lock{mutex_};
    const auto found = all_.find(handle);
    if (found != all_.end() && --found->second.references == 0) all_.erase(found);
  }

  void remove(CUcontext handle) {
    const std::lock_guard lock{mutex_};
    all_.erase(handle);
  }

  [[nodiscard]] std::optional<Context> find(CUcontext handle) const {
    const std::lock_guard lock{mutex_};
    const auto found = all_.find(handle);
    return found != all_.end() ? std::optional{found->second} : std::nullopt;
  }

  [[nodiscard]] bool is(CUcontext handle, Context::Kind kind) const {
    const std::optional<Context> context = find(handle);
    return context && context->kind == kind;
  }

  /// Those of that kind, on one device or on all.
  [[nodiscard]] std::vector<CUcontext> list(Context::Kind kind, std::optional<int> device) const {
    const std::lock_guard lock{mutex_};
    std::vector<CUcontext> handles;
    for (const auto& [handle, each] : all_) {
      if (each.kind == kind && each.device == device.value_or(each.device))
        handles.push_back(handle);
    }
    return handles;
  }

  // Peer access: `user` can reach the plain memory of `owner`.

  void add_peer(CUcontext owner, CUcontext user, int device_of_user) {
    const std::lock_guard lock{mutex_};
    peers_[{owner, user}] = device_of_user;
  }

  void remove_peer(CUcontext owner, CUcontext user) {
    const std::lock_guard lock{mutex_};
    peers_.erase({owner, user});
  }

  /// For a context that has ended or has been reset.
  void remove_peers_of(CUcontext context) {
    const std::lock_guard lock{mutex_};
    std::erase_if(peers_, [&](const auto& entry) {
      return entry.first.first == context || entry.first.second == context;
    });
  }

  /// With their devices.
  [[nodiscard]] std::map<CUcontext, int> users_of(CUcontext owner) const {
    const std::lock_guard lock{mutex_};
    std::map<CUcontext, int> users;
    for (const auto& [pair, device] : peers_) {
      if (pair.first == owner) users.emplace(pair.second, device);
    }
    return users;
  }

 private:
  mutable std::mutex mutex_;
  std::map<CUcontext, Context> all_;
  std::map<std::pair<CUcontext, CUcontext>, int> peers_;
};

}  // namespace vmm::run
