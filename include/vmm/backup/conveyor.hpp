#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <utility>

#include "vmm/backup/piece.hpp"
#include "vmm/backup/store.hpp"

namespace vmm::detail {

/// A piece on its way to or from the device.
template <Backend B>
struct Cargo {
  Piece<B>* piece = nullptr;
  std::byte* base = nullptr;  ///< Where the device has the span.
  Range frames = {};          ///< Its rows of the kernels' table: one for each live part.
};

/// Moves pieces across the link, plain or packed, on a lane that it borrows. Destroying it waits
/// for all that it queued, so no memory is given up under a copy.
template <Backend B>
class Conveyor {
 public:
  /// Disk I/O at a time. Each has staging memory for one piece.
  static constexpr std::size_t docks = 4;

  explicit Conveyor(Store<B>& store) : store_(store), lane_(store.borrow_lane()) {}
  Conveyor(const Conveyor&) = delete;
  Conveyor& operator=(const Conveyor&) = delete;

  ~Conveyor() {
    bool sound = drain(lane_->side);
    for (const Stream<B>& stream : lane_->streams) sound = drain(stream) && sound;
    for (Dock& dock : docks_) {
      if (dock.stream) drain(*dock.stream);
      store_.retire(std::move(dock.slab));
    }
    if (sound) store_.device().quietly([&] { store_.give_back(lane_); });
  }

  /// Makes room for `events` pieces, and for the rows that were given out.
  void reserve(std::size_t events) {
    while (lane_->events.size() < events) lane_->events.emplace_back(store_.device());
    if (rows_ * sizeof(Frame) <= (lane_->table ? lane_->table->size() : 0)) return;
    store_.retire(std::exchange(lane_->table, store_.scratch((rows_ + rows_ / 4) * sizeof(Frame))));
  }

  /// Gives a cargo the rows that kernels need. Call `reserve` after the last.
  void enrol(Cargo<B>& cargo) noexcept {
    cargo.frames.begin = rows_;
    for (const Part& part : cargo.piece->parts) rows_ += part.live != 0 ? 1 : 0;
    cargo.frames.end = rows_;
  }

  /// Calls `visit(part, frame)` for each row of a cargo.
  template <class Visit>
  void for_each_row(const Cargo<B>& cargo, Visit visit) const {
    auto* frame = reinterpret_cast<Frame*>(lane_->table->data()) + cargo.frames.begin;
    for (Part& part : cargo.piece->parts) {
      if (part.live != 0) visit(part, *frame++);
    }
  }

  /// Fills in a cargo's rows. `storage` is where the device sees its packed form.
  void describe(const Cargo<B>& cargo, std::byte* storage = nullptr) const {
    for_each_row(cargo, [&](const Part& part, Frame& frame) {
      frame = part.frame(cargo.base + part.offset, storage);
    });
  }

  void digest(Range rows, const Stream<B>& stream) const {
    const typename B::Scope scope{store_.device().context()};
    store_.kernels().digest(on_device(rows), rows.size(), store_.key(), stream.native());
  }
  void measure(Range rows, const Stream<B>& stream) const {
    launch(store_.kernels().measure, rows, stream);
  }

  /// Queues the copy of a piece's stale parts into `slab`.
  void save(const Cargo<B>& cargo, const Slab<B>& slab, const Stream<B>& stream) const {
    if (cargo.piece->packed) {
      describe(cargo, slab.device_data());
      return launch(store_.kernels().pack, cargo.frames, stream);
    }
    for_each_run(*cargo.piece, &Part::stale, [&](const Part& first, std::size_t size) {
      stream.copy(slab.data() + first.at, cargo.base + first.offset, size);
    });
  }

  /// Queues the copy of a piece's live parts from `slab`, which is null if nothing is stored.
  void load(const Cargo<B>& cargo, const Slab<B>* slab, const Stream<B>& stream) const {
    if (!cargo.frames.empty()) describe(cargo, slab != nullptr ? slab->device_data() : nullptr);
    if (cargo.piece->packed) return launch(store_.kernels().unpack, cargo.frames, stream);
    for_each_run(*cargo.piece, &Part::live, [&](const Part& first, std::size_t size) {
      stream.copy(cargo.base + first.offset, slab->data() + first.at, size);
    });
  }

  [[nodiscard]] const Stream<B>& side() const noexcept { return lane_->side; }
  [[nodiscard]] Event<B>& event(std::size_t index) const noexcept { return lane_->events[index]; }
  /// Plain copies all take one stream, so that they arrive in order.
  [[nodiscard]] const Stream<B>& stream_for(const Piece<B>& piece) noexcept {
    return lane_->streams[piece.packed ? turn_++ % 2 : 0];
  }

  /// Staging memory for at least `size` bytes and a stream, for the use of one thread.
  std::pair<const Slab<B>&, const Stream<B>&> dock(std::size_t index, std::size_t size) {
    Dock& dock = docks_.at(index);
    if (!dock.stream) dock.stream.emplace(store_.device());
    if (!dock.slab) dock.slab = store_.scratch(size);
    return {*dock.slab, *dock.stream};
  }

 private:
  struct Dock {
    std::optional<Stream<B>> stream;
    std::shared_ptr<Slab<B>> slab;
  };

  /// Calls `copy(first part, bytes)` for each run of adjacent parts whose `wanted` is set.
  template <class Flag, class Copy>
  static void for_each_run(const Piece<B>& piece, Flag Part::* wanted, Copy copy) {
    for (auto part = piece.parts.begin(); part != piece.parts.end();) {
      const Part& first = *part++;
      if (!(first.*wanted)) continue;
      std::size_t end = first.range().end;
      for (; part != piece.parts.end() && (*part).*wanted && part->offset == end; ++part) {
        end += part->size;
      }
      copy(first, end - first.offset);
    }
  }

  [[nodiscard]] Frame* on_device(Range rows) const noexcept {
    return reinterpret_cast<Frame*>(lane_->table->device_data()) + rows.begin;
  }

  template <class Kernel>
  void launch(Kernel kernel, Range rows, const Stream<B>& stream) const {
    const typename B::Scope scope{store_.device().context()};
    kernel(on_device(rows), rows.size(), stream.native());
  }

  /// A wait that fails again and again means a fault, after which nothing runs.
  bool drain(const Stream<B>& stream) const noexcept {
    for (int attempt = 0; attempt < 3; ++attempt) {
      if (store_.device().quietly([&] { stream.synchronize(); })) return true;
    }
    return false;
  }

  Store<B>& store_;
  std::unique_ptr<Lane<B>> lane_;
  std::array<Dock, docks> docks_;
  std::size_t rows_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace vmm::detail
