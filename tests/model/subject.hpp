#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <random>
#include <stdexcept>
#include <string>

#include "model/reference.hpp"
#include "suite/arena_rig.hpp"

namespace vmm::test::model {

/// Far cheaper than an assertion of Catch2's.
inline void expect(bool truth, const char* claim) {
  if (!truth) throw std::logic_error{std::string{"expected that "} + claim};
}

/// An arena beside its reference, with the means to make it fail and to compare the two.
class Subject {
  // These outlive the rig, whose hooks read them.
  std::atomic<std::size_t> calls_{0};
  std::atomic<std::uint64_t> doomed_{0};  ///< A bit for each of the next calls that is to fail.

 public:
  using Fake = Faulty<DefaultBackend>;

  explicit Subject(std::uint64_t seed) : random_(seed) {
    for (const Tag& tag : tags) rig.arena.configure(tag.name, {});
    for (const Call call : fallible) {
      rig.faults.before(call, [this, call] {
        const std::size_t n = calls_++;
        if (n < 64 && (doomed_ >> n & 1U) != 0) rig.faults.fail_nth(call, 1);
      });
    }
  }

  /// How many calls failed by injection, and how many for want of memory.
  std::size_t injected_failures = 0;
  std::size_t shortages = 0;

  /// From 0 to `count` - 1.
  std::size_t pick(std::size_t count) { return random_() % count; }
  bool one_in(std::size_t count) { return pick(count) == 0; }
  std::uint64_t next_seed() { return random_() >> 32U; }

  /// Runs a call that the model allows, now and then with up to `most_failures` driver calls
  /// failing. Returns whether it succeeded.
  template <class Function>
  bool attempt(Function call, std::size_t most_failures = 1) {
    const std::size_t before = rig.faults.injected();
    std::uint64_t doomed = 0;
    if (one_in(2)) {
      const std::size_t reach = std::size_t{2} << pick(6);
      for (std::size_t i = pick(most_failures); i < most_failures; ++i) {
        doomed |= std::uint64_t{1} << pick(reach);
      }
    }
    calls_ = 0;
    doomed_ = doomed;
    std::size_t failures = 0;
    bool done = false;
    try {
      call();
      done = true;
    } catch (const Error& error) {
      if (std::string{error.what()}.find("injected") == std::string::npos) {
        if (!is_due_to_a_limit(error)) throw;
        ++shortages;
        ++failures;
      } else {
        ++injected_failures;
      }
    }
    doomed_ = 0;
    rig.faults.heal();
    failures += rig.faults.injected() - before;
    rollback_may_have_failed = failures > 1 || (!done && quota.limit() != unlimited);
    return done;
  }

  template <class Function>
  static void expect_refusal(Function call) {
    try {
      static_cast<void>(call());
    } catch (const Error& error) {
      return expect(error.cause() == Cause::invalid_state, "the tag's state is the reason");
    }
    expect(false, "the call is refused");
  }

  void check_counters() const {
    Stats total;
    for (const Tag& tag : tags) {
      const Stats stats = rig.arena.stats(tag.name);
      expect(rig.arena.is_paused(tag.name) == tag.paused, "is_paused is right");
      expect(rig.arena.is_frozen(tag.name) == tag.frozen, "is_frozen is right");
      expect(stats.live_buffers == tag.items.size(), "live_buffers is right");
      expect(stats.live_bytes == tag.live_bytes(rig.page), "live_bytes is right");
      expect(stats.resident_bytes + stats.offloaded_bytes + stats.paused_bytes >=
                 stats.live_bytes + stats.cached_bytes,
             "there is memory for what is live or cached");
      expect(tag.stranded || tag.is_partial ||
                 (tag.paused ? stats.resident_bytes : stats.paused_bytes) == 0,
             "a tag is wholly paused or wholly resident");
      total += stats;
    }
    expect(total == rig.arena.stats(), "the tags add up");
    expect(total.resident_bytes == quota.used(), "the quota is charged what is resident");
    expect(total.resident_bytes == rig.faults.bytes(Object::handle), "no handle is astray");
    expect(total.reserved_bytes == rig.faults.bytes(Object::reservation), "no range is astray");
    expect(total.backup_bytes + total.offloaded_bytes <= rig.arena.host_bytes(),
           "backups and offloaded memory count against the cap");
    const std::size_t on_host = rig.faults.bytes(Object::host_handle);
    expect(total.offloaded_bytes == on_host || (may_have_spares && total.offloaded_bytes < on_host),
           "no host handle is astray");
    expect(total.backup_bytes <= rig.faults.bytes(Object::registration) || any_stranded(),
           "backups are pinned");
  }

  /// All that is resident, and a sample of what is paused.
  void check_bytes(const Tag& tag) {
    for (const Item& item : tag.items) {
      for (const Probe& probe : item.probes) check_probe(tag, item.data + probe.offset, probe);
    }
  }

  const Quota quota;
  WatchedRig<DefaultBackend> rig{{.quota = quota, .threads = 1},
                                 device_is_host ? small_machine : Machine{}};
  std::array<Tag, 3> tags{Tag{"a"}, Tag{"b"}, Tag{"c"}};
  bool host_is_capped = false;
  bool may_have_spares = false;  ///< Host chunks that are kept for later offloads.
  bool rollback_may_have_failed = false;

 private:
  /// Not those that destroy an object: after such a failure the driver's records differ for good.
  static constexpr std::array fallible{Call::memory_info,
                                       Call::synchronize_device,
                                       Call::create,
                                       Call::reserve,
                                       Call::map,
                                       Call::set_access,
                                       Call::unmap,
                                       Call::register_host,
                                       Call::create_stream,
                                       Call::synchronize_stream,
                                       Call::identify,
                                       Call::copy,
                                       Call::fill,
                                       Call::create_event,
                                       Call::record,
                                       Call::is_complete,
                                       Call::synchronize_event,
                                       Call::wait};

  [[nodiscard]] bool is_due_to_a_limit(const Error& error) const {
    const auto* shortage = dynamic_cast<const OutOfMemory*>(&error);
    if (shortage == nullptr) return false;
    return shortage->resource() == Resource::quota
               ? quota.limit() != unlimited
               : shortage->resource() == Resource::host && host_is_capped;
  }

  [[nodiscard]] bool any_stranded() const {
    return tags[0].stranded || tags[1].stranded || tags[2].stranded;
  }

  void check_probe(const Tag& tag, const std::byte* data, const Probe& probe) {
    const bool sampled = one_in(8);
    if (tag.stranded) return;
    const auto access = rig.faults.access(data);
    expect(tag.paused || !probe.committed
               ? !access || (tag.is_partial && probe.committed)
               : access == (tag.frozen ? Access::read : Access::read_write),
           "the driver has the right mappings");
    if (probe.bytes.empty()) return;
    if (!tag.paused) {
      compare(device_is_host ? Bytes(data, data + probe.size) : download(rig.gpu, data, probe.size),
              probe);
    } else if (sampled && probe.saved) {
      compare(rig.backup_of(data, probe.size), probe);
    }
  }

  static void compare(const Bytes& got, const Probe& probe) {
    if (const Comparison same = same_bytes(got, probe.bytes); !same) {
      throw std::logic_error{"at offset " + std::to_string(probe.offset) + ", " + same.difference};
    }
  }

  std::mt19937_64 random_;
};

}  // namespace vmm::test::model
