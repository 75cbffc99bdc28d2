#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "vmm/backup/arrivals.hpp"
#include "vmm/backup/conveyor.hpp"
#include "vmm/backup/meter.hpp"
#include "vmm/backup/plan.hpp"
#include "vmm/detail/allocator/core.hpp"
#include "vmm/detail/crew.hpp"

namespace vmm::detail {

/// Puts memory and contents back behind some spans, a window at a time. It never changes a backup.
template <Backend B>
class Loader {
 public:
  /// `arrivals` must be closed before this is destroyed.
  Loader(Core<B>& core, Store<B>& store, Meter& meter, Arrivals<B>& arrivals)
      : core_(core), store_(store), meter_(meter), arrivals_(arrivals), conveyor_(store) {}

  void add(Span<B>& span, const TagOptions& options) {
    Backup<B>& backup = *Backup<B>::of(span);
    const std::size_t size = store_.window_size();
    std::size_t end = 0;
    for (const Range committed : span.chunks.committed(span.chunks.whole())) {
      for (std::size_t at = std::max(end, round_down(committed.begin, size)); at < committed.end;
           at = end) {
        end = std::min(at + size, span.chunks.size());
        Piece<B>* piece = at < backup.released() ? backup.piece_at(at) : nullptr;
        jobs_.push_back({{piece, span.data}, &span, &options, {at, end}});
      }
    }
  }

  /// Ends the adding. Windows go in the order of the addresses in `first`, and then as added.
  void plan(const std::vector<Range>& first) {
    std::size_t added = 0;
    for (Job& job : jobs_) {
      const auto asked = std::ranges::find_if(
          first, [&](Range range) { return !overlap(addresses_of(job), range).empty(); });
      job.rank = {asked - first.begin(), added++};
    }
    std::ranges::sort(jobs_, {}, &Job::rank);
    std::size_t pieces = 0;
    for (Job& job : jobs_) {
      arrivals_.expect(addresses_of(job));
      if (job.cargo.piece == nullptr) continue;
      job.event = pieces++;
      if (job.cargo.piece->packed || verifies(job)) conveyor_.enrol(job.cargo);
      meter_.report().kept_bytes += job.cargo.piece->live_bytes();
      meter_.expect(stored_bytes(job));
    }
    conveyor_.reserve(pieces);
    arrivals_.open();
  }

  [[nodiscard]] std::size_t windows() const noexcept { return jobs_.size(); }

  /// Gives a window its memory. It can be tried again after `OutOfMemory`.
  void map(std::size_t window) {
    const auto watch = meter_.mapping();
    Job& job = jobs_[window];
    Lock lock = core_.books().lock();
    const auto fresh = core_.cache().under_pressure(&job.span->tag, lock, [&] {
      const Unlocked unlocked{lock};
      return job.span->chunks.restore(job.window);
    });
    lock.unlock();
    const std::optional<std::byte> value = filler_of(job);
    if (!value) return;
    job.blank.insert(job.blank.end(), fresh.begin(), fresh.end());
    for (const Range range : job.blank) {
      conveyor_.side().fill(writable(*job.span, range) + range.begin, *value, range.size());
      filling_ = true;
    }
  }

  /// Queues the copy into a window that is mapped. Windows are started in order.
  void start(std::size_t window) {
    const auto watch = meter_.copying();
    if (std::exchange(filling_, false)) conveyor_.side().synchronize();
    Job& job = jobs_[window];
    const Piece<B>* piece = job.cargo.piece;
    if (piece == nullptr) return arrivals_.announce(addresses_of(job), nullptr);
    job.cargo.base = writable(*job.span, job.window);
    if (piece->extent) {
      on_disk_.push_back(window);
      largest_ = std::max(largest_, piece->extent->size());
    } else {
      const Stream<B>& stream = conveyor_.stream_for(*piece);
      load(job, piece->slab.get(), stream);
      conveyor_.event(job.event).record(stream);
      if (!verifies(job)) arrivals_.announce(addresses_of(job), &conveyor_.event(job.event));
    }
  }

  /// Reads what is on disk, and waits for all windows.
  void finish() {
    const auto watch = meter_.copying();
    Crew readers{on_disk_.size(), Conveyor<B>::docks,
                 [this](std::size_t n, std::size_t dock) { read(jobs_[on_disk_[n]], dock); }};
    std::size_t from_disk = 0;
    for (const Job& job : jobs_) {
      if (job.cargo.piece == nullptr) continue;
      if (job.cargo.piece->extent) {
        readers.wait_for(++from_disk);
      } else {
        conveyor_.event(job.event).synchronize();
      }
      if (verifies(job)) verify(job);
      arrivals_.announce(addresses_of(job), nullptr);
      meter_.report().loaded_bytes += stored_bytes(job);
      meter_.advance(stored_bytes(job));
    }
  }

  /// Maps everything, and only then loads.
  void run() {
    for (std::size_t window = 0; window < windows(); ++window) map(window);
    for (std::size_t window = 0; window < windows(); ++window) start(window);
    finish();
  }

 private:
  struct Job {
    Cargo<B> cargo;  ///< Its piece is null if the window has nothing to load.
    Span<B>* span;
    const TagOptions* options;
    Range window;
    std::pair<std::ptrdiff_t, std::size_t> rank = {};
    std::size_t event = 0;
    std::vector<Range> blank = {};  ///< New memory to fill, which a second `map` would not see.
  };

  /// A second, writable mapping of a frozen span. Through it the span is loaded without ever being
  /// writable at the addresses that users have.
  struct Door {
    Door(const Device<B>& owner, const Span<B>& span)
        : device(owner), chunks(owner, span.chunks.size(), span.page, {}, {}, Rights<B>{owner}) {}
    ~Door() {
      device.quietly([&] { chunks.unmap(chunks.whole()); });
    }

    const Device<B>& device;
    ChunkTable<B> chunks;
  };

  static Range addresses_of(const Job& job) noexcept {
    const std::size_t base = address_of(job.span->data);
    return {base + job.window.begin, base + job.window.end};
  }

  static bool verifies(const Job& job) { return job.options->verify && job.cargo.piece->digested; }

  static std::size_t stored_bytes(const Job& job) {
    std::size_t bytes = 0;
    for (const Part& part : job.cargo.piece->parts) bytes += part.live != 0 ? part.stored : 0;
    return bytes;
  }

  static std::optional<std::byte> filler_of(const Job& job) {
    const Contents contents = Backup<B>::of(*job.span)->contents();
    if (contents == Contents::poison) return poison_byte;
    // An export shows every byte, so none may be left over from another user.
    if (contents == Contents::zero || job.span->tag.properties.shareable) {
      return std::byte{0};
    }
    return std::nullopt;
  }

  /// A base address from which `range` of the span can be written.
  std::byte* writable(Span<B>& span, Range range) {
    if (!span.tag.frozen) return span.data;
    ChunkTable<B>& door = doors_.try_emplace(&span, store_.device(), span).first->second.chunks;
    for (const Range chunks : span.chunks.committed(range)) {
      door.alias(chunks, span.chunks, chunks.begin, [] {});
    }
    return door.data();
  }

  void load(const Job& job, const Slab<B>* slab, const Stream<B>& stream) const {
    conveyor_.load(job.cargo, slab, stream);
    if (verifies(job)) conveyor_.digest(job.cargo.frames, stream);
  }

  void read(const Job& job, std::size_t dock) {
    const auto [slab, stream] = conveyor_.dock(dock, largest_);
    job.cargo.piece->extent->read({slab.data(), job.cargo.piece->stored}, store_.key());
    load(job, &slab, stream);
    stream.synchronize();
  }

  void verify(const Job& job) const {
    conveyor_.for_each_row(job.cargo, [&](const Part& part, const Frame& frame) {
      if (frame.digest == part.digest) return;
      fail(Cause::damaged, "the " + format_size(part.size) + " at " +
                               format_address(job.span->data + part.offset) + " in " +
                               quoted_tag(job.span->tag.name) + " are not what was saved");
    });
  }

  Core<B>& core_;
  Store<B>& store_;
  Meter& meter_;
  Arrivals<B>& arrivals_;
  std::map<const Span<B>*, Door> doors_;  // Before the conveyor, which waits for their copies.
  Conveyor<B> conveyor_;
  std::vector<Job> jobs_;
  bool filling_ = false;
  std::vector<std::size_t> on_disk_;  // Of `jobs_`.
  std::size_t largest_ = 0;
};

}  // namespace vmm::detail
