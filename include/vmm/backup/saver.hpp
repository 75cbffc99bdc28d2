#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "vmm/backup/conveyor.hpp"
#include "vmm/backup/housing.hpp"
#include "vmm/backup/meter.hpp"
#include "vmm/detail/crew.hpp"

namespace vmm::detail {

/// Makes the planned pieces of some spans current. It reads the device and never changes it.
template <Backend B>
class Saver {
 public:
  Saver(Store<B>& store, Meter& meter) : store_(store), meter_(meter), conveyor_(store) {}

  /// Spans are saved in the order in which they are added.
  void add(Span<B>& span, const TagOptions& options) {
    Backup<B>& backup = *Backup<B>::of(span);
    for (auto& [start, piece] : backup.pieces()) {
      if (!piece.current) jobs_.push_back({{&piece, span.data}, &backup, &options, start});
    }
  }

  /// Only gets storage, for the pieces that have none. The device may be at work meanwhile.
  void prepare() {
    std::erase_if(jobs_, [](const Job& job) { return job.cargo.piece->digested; });
    enrol();
    house(jobs_);
    const auto watch = meter_.pinning();
    Pinner<B> pinner{store_, unpinned()};
    for (const Job& job : jobs_) {
      if (needs_pinning(job)) pinner.pin_next();
    }
  }

  /// Finds out what has to be copied, and takes storage for it. The device must be idle.
  void scan() {
    enrol();
    find_changes();
    // Measuring would leave the link idle for 2% of the time, so the first pieces go ahead.
    const std::span<Job> jobs{jobs_};
    std::size_t head = 0;
    while (head < std::min<std::size_t>(jobs.size(), 8) && wants_packing(jobs[head]) &&
           jobs[head].cargo.piece->slab) {
      ++head;
    }
    house(jobs.first(head));
    while (started_ < head && !needs_pinning(jobs[started_])) start_next();
    house(jobs.subspan(head));
    for (const Job& job : jobs_) meter_.expect(stale_bytes(job));
  }

  /// Returns once every copy is under way.
  void start() {
    for (std::size_t i = 0; i < jobs_.size(); ++i) {
      if (!jobs_[i].cargo.piece->extent) continue;
      on_disk_.push_back(i);
      largest_ = std::max(largest_, jobs_[i].cargo.piece->extent->size());
    }
    writers_.emplace(on_disk_.size(), Conveyor<B>::docks,
                     [this](std::size_t n, std::size_t dock) { write(jobs_[on_disk_[n]], dock); });
    Pinner<B> pinner{store_, unpinned()};
    while (started_ < jobs_.size()) {
      if (needs_pinning(jobs_[started_])) {
        const auto watch = meter_.pinning();
        pinner.pin_next();
      }
      start_next();
      while (done_ + 1 < started_ && is_next_done()) finish_next();
    }
  }

  /// Waits until the pieces of `backup` that start before `end` are current.
  void finish(const Backup<B>& backup, std::size_t end) {
    const auto watch = meter_.copying();
    std::size_t last = done_;
    for (std::size_t i = done_; i < started_; ++i) {
      if (jobs_[i].backup == &backup && jobs_[i].start < end) last = i + 1;
    }
    while (done_ < last) finish_next();
  }

  /// Waits for all that was started.
  void finish() {
    const auto watch = meter_.copying();
    while (done_ < started_) finish_next();
  }

 private:
  struct Job {
    Cargo<B> cargo;
    Backup<B>* backup;
    const TagOptions* options;
    std::size_t start;
  };

  static bool wants_digests(const Job& job) {
    return job.options->detect_changes || job.options->verify;
  }
  static bool wants_packing(const Job& job) { return job.options->pack; }

  static bool needs_pinning(const Job& job) {
    return job.cargo.piece->slab && !job.cargo.piece->slab->is_pinned();
  }

  static std::size_t stale_bytes(const Job& job) {
    std::size_t bytes = 0;
    for (const Part& part : job.cargo.piece->parts) bytes += part.stale ? part.stored : 0;
    return bytes;
  }

  static void make_all_stale(const Job& job) {
    for (Part& part : job.cargo.piece->parts) part.stale = true;
  }

  [[nodiscard]] std::vector<Slab<B>*> unpinned() const {
    std::vector<Slab<B>*> slabs;
    for (const Job& job : jobs_) {
      if (needs_pinning(job)) slabs.push_back(job.cargo.piece->slab.get());
    }
    return slabs;
  }

  void enrol() {
    const auto watch = meter_.scanning();
    for (Job& job : jobs_) {
      make_all_stale(job);
      if (wants_digests(job) || wants_packing(job)) conveyor_.enrol(job.cargo);
    }
    conveyor_.reserve(jobs_.size());
  }

  /// Runs a kernel over the jobs that `want` it, in as few launches as their rows allow.
  template <class Launch>
  void inspect(std::span<Job> jobs, bool (*want)(const Job&), Launch launch) {
    std::vector<Range> rows;
    for (const Job& job : jobs) {
      if (!want(job)) continue;
      conveyor_.describe(job.cargo);
      append(rows, job.cargo.frames);
    }
    for (const Range run : rows) (conveyor_.*launch)(run, conveyor_.side());
    if (!rows.empty()) conveyor_.side().synchronize();
  }

  /// Drops the jobs that have nothing to copy.
  void find_changes() {
    const auto watch = meter_.scanning();
    inspect(jobs_, wants_digests, &Conveyor<B>::digest);
    for (const Job& job : jobs_) {
      Piece<B>& piece = *job.cargo.piece;
      const bool comparable = job.options->detect_changes && piece.digested;
      piece.current = comparable;
      if (wants_digests(job)) {
        conveyor_.for_each_row(job.cargo, [&](Part& part, const Frame& frame) {
          part.stale = !comparable || part.digest != frame.digest;
          part.digest = frame.digest;
          if (part.stale) piece.current = false;
        });
      }
      piece.digested = piece.current;
    }
    std::erase_if(jobs_, [](const Job& job) { return job.cargo.piece->current; });
  }

  void house(std::span<Job> jobs) {
    {
      const auto watch = meter_.scanning();
      inspect(jobs, wants_packing, &Conveyor<B>::measure);
    }
    const auto watch = meter_.pinning();
    Housing<B> housing{store_};
    for (const Job& job : jobs) {
      Piece<B>& piece = *job.cargo.piece;
      if (wants_packing(job)) {
        conveyor_.for_each_row(job.cargo, [](Part& part, const Frame& frame) {
          part.stored = frame.packed_size;
          part.pattern = frame.pattern;
        });
      }
      const bool was_packed = piece.packed;
      piece.lay_out(wants_packing(job));
      const bool housed = is_housed(piece, job.options->storage);
      if (!housed) housing.add(*job.backup, piece, *job.options);
      // Only a plain piece in host memory can be mended part by part.
      if (!housed || was_packed || piece.packed || piece.extent) make_all_stale(job);
    }
    housing.take();
  }

  void start_next() {
    const auto watch = meter_.copying();
    const Job& job = jobs_[started_];
    if (const Piece<B>& piece = *job.cargo.piece; piece.slab) {
      const Stream<B>& stream = conveyor_.stream_for(piece);
      conveyor_.save(job.cargo, *piece.slab, stream);
      conveyor_.event(started_).record(stream);
    }
    ++started_;
  }

  void write(const Job& job, std::size_t dock) {
    const auto [slab, stream] = conveyor_.dock(dock, largest_);
    conveyor_.save(job.cargo, slab, stream);
    stream.synchronize();
    job.cargo.piece->extent->write({slab.data(), job.cargo.piece->stored}, store_.key());
  }

  bool is_next_done() {
    const Piece<B>& piece = *jobs_[done_].cargo.piece;
    return piece.extent ? writers_->has_done(written_ + 1)
                        : !piece.slab || conveyor_.event(done_).is_complete();
  }

  void finish_next() {
    const Job& job = jobs_[done_];
    Piece<B>& piece = *job.cargo.piece;
    if (piece.slab) conveyor_.event(done_).synchronize();
    if (piece.extent) {
      writers_->wait_for(written_ + 1);
      ++written_;
    }
    ++done_;
    piece.current = true;
    piece.digested = wants_digests(job);
    const std::size_t bytes = stale_bytes(job);
    meter_.report().saved_bytes += bytes;
    meter_.advance(bytes);
  }

  Store<B>& store_;
  Meter& meter_;
  Conveyor<B> conveyor_;
  std::vector<Job> jobs_;
  std::size_t started_ = 0;
  std::size_t done_ = 0;

  std::vector<std::size_t> on_disk_;  // Of `jobs_`.
  std::size_t largest_ = 0;
  std::size_t written_ = 0;
  std::optional<Crew> writers_;  // Last, so that they stop first.
};

}  // namespace vmm::detail
