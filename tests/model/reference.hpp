#pragma once

// What an arena should hold, with no pages, pieces or backups.

#include <cstddef>
#include <list>
#include <string>
#include <vector>

#include "support/bytes.hpp"
#include "vmm/pausable_arena.hpp"

namespace vmm::test::model {

/// Some bytes of a buffer that the model follows.
struct Probe {
  std::size_t offset = 0;
  std::size_t size = 0;
  bool committed = true;
  Mark mark = Mark::inherit;
  Bytes bytes = {};    ///< Empty while they could be anything.
  bool saved = false;  ///< The last pause kept them.
};

struct Item {
  std::byte* data = nullptr;
  /// Zero for a growable buffer, which has a probe in each page that it may commit.
  std::size_t size = 0;
  std::vector<Probe> probes = {};
};

struct Tag {
  std::string name;
  std::list<Item> items = {};
  Contents contents = Contents::keep;
  bool retains = false;
  bool overflows = false;
  bool used = false;
  bool paused = false;
  bool frozen = false;
  /// Paused by a call whose rollback failed, so some of it may be on the device and not saved.
  bool stranded = false;
  /// Paused by a release, so some of it may be on the device.
  bool is_partial = false;

  [[nodiscard]] bool keeps() const {
    return contents == Contents::keep || contents == Contents::frozen;
  }
  [[nodiscard]] bool is_writable() const { return !paused && !frozen; }

  [[nodiscard]] std::size_t live_bytes(std::size_t page) const {
    std::size_t bytes = 0;
    for (const Item& item : items) {
      bytes += item.size;
      for (const Probe& probe : item.probes) bytes += item.size == 0 && probe.committed ? page : 0;
    }
    return bytes;
  }

  void pause() {
    if (!used) return;
    if (!paused) {
      frozen = contents == Contents::frozen;
      for_each_unkept([&](Probe& probe) {
        if (contents == Contents::zero) probe.bytes.assign(probe.size, std::byte{0});
        if (contents == Contents::poison) probe.bytes.assign(probe.size, poison_byte);
      });
    }
    paused = true;
    stranded = is_partial = false;
  }

  void release() {
    const bool was_stranded = stranded;
    pause();
    stranded = was_stranded;
    is_partial = true;
  }

  /// For a pause that failed after it had given back memory.
  void lose_unkept() {
    if (!paused) for_each_unkept([](Probe&) {});
  }

  void resume() { paused = stranded = is_partial = false; }

 private:
  template <class Visit>
  void for_each_unkept(Visit visit) {
    for (Item& item : items) {
      for (Probe& probe : item.probes) {
        probe.saved = probe.mark == Mark::keep || (probe.mark == Mark::inherit && keeps());
        if (probe.saved || !probe.committed) continue;
        probe.bytes.clear();
        visit(probe);
      }
    }
  }
};

}  // namespace vmm::test::model
