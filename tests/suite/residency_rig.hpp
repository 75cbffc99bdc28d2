#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "suite/arena_rig.hpp"
#include "vmm/residency.hpp"

namespace vmm::test {

/// Models of one tag each, in buffers of one page, under a quota of `room` pages.
template <Backend B>
struct ResidencyRig {
  ResidencyRig(Rig<B>& of, Quota& quota, std::size_t room) : rig(of), residency(of.arena) {
    quota.set_limit(room * rig.page);
  }

  /// It is awake afterwards, and others may have made room for it.
  void add(const std::string& name, std::size_t pages, const ModelOptions& options = {},
           const TagOptions& tag_options = {}) {
    rig.arena.configure(name, tag_options);
    residency.add(name, name, options);
    const Lease lease = residency.acquire(name);
    for (std::size_t i = 0; i < pages; ++i) {
      buffers[name].push_back(rig.filled(rig.page, name, seed_of(name, i)));
    }
  }

  void add_asleep(const std::string& name, std::size_t pages, const ModelOptions& options = {},
                  const TagOptions& tag_options = {}) {
    add(name, pages, options, tag_options);
    residency.sleep(name);
  }

  [[nodiscard]] static std::uint64_t seed_of(const std::string& name, std::size_t buffer) {
    return 1000 * static_cast<std::uint64_t>(name.front()) + buffer;
  }

  [[nodiscard]] std::size_t resident_pages(const std::string& name) const {
    return rig.arena.stats(name).resident_bytes / rig.page;
  }

  /// Acquires the model, and compares all its bytes.
  [[nodiscard]] Comparison is_intact(const std::string& name) {
    const Lease lease = residency.acquire(name);
    const std::vector<Buffer>& own = buffers.at(name);
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (Comparison result = holds(rig.gpu, own[i], seed_of(name, i)); !result) return result;
    }
    return {};
  }

  Rig<B>& rig;
  std::map<std::string, std::vector<Buffer>> buffers;
  Residency<B> residency;
};

}  // namespace vmm::test
