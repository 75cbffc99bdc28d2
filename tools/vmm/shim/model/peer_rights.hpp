#pragma once

#include <set>
#include <utility>
#include <vector>

#include "shim/model/chunk.hpp"
#include "shim/model/contexts.hpp"

namespace vmm::run {

/// The other devices that can use one mapping of plain memory. The driver's peer access does not
/// cover a mapping, which has rights of its own.
class PeerRights {
 public:
  /// Gives the rights that peer access to `owner` says, and takes away those that it no longer
  /// says.
  void update(Range mapping, const Device& device, CUcontext owner, const Contexts& contexts) {
    std::set<int> wanted;
    for (const auto& [user, ordinal] : contexts.users_of(owner)) {
      if (ordinal != device.ordinal()) wanted.insert(ordinal);
    }
    std::vector<CUmemAccessDesc> changes;
    for (const int peer : wanted) {
      if (may_be_lost_ || !given_.contains(peer)) changes.push_back(access_for(peer));
    }
    for (const int peer : given_) {
      if (!wanted.contains(peer))
        changes.push_back(access_for(peer, CU_MEM_ACCESS_FLAGS_PROT_NONE));
    }
    if (!changes.empty()) {
      check(REAL(cuMemSetAccess)(mapping.start, mapping.size, changes.data(), changes.size()),
            "cuMemSetAccess", device, 0);
    }
    given_ = std::move(wanted);
    may_be_lost_ = false;
  }

  /// For a sleep, since a wake maps memory with no rights for peers.
  void mark_lost() noexcept { may_be_lost_ = true; }

 private:
  std::set<int> given_;
  bool may_be_lost_ = false;
};

}  // namespace vmm::run
