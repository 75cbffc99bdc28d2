#pragma once

// Reads backups with the CPU alone, so that it works after the device has faulted.

#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "vmm/backup/backup.hpp"
#include "vmm/backup/plan.hpp"
#include "vmm/coding/packing.hpp"

namespace vmm::detail {

/// Which saved bytes a reader accepts.
enum class Saved { current, current_or_retained };

/// The piece that holds the whole of `range`, which lies in one window; null if there is none.
template <Backend B>
Piece<B>* piece_holding(const Span<B>& span, Range range, Saved saved) noexcept {
  Piece<B>* piece = span.backup ? Backup<B>::of(span)->piece_at(range.begin) : nullptr;
  if (piece == nullptr) return nullptr;
  if (!piece->current && !(piece->retained && saved == Saved::current_or_retained)) return nullptr;
  std::size_t bytes = 0;
  for (const Part& part : piece->parts_in(range)) {
    if (part.live != 0) bytes += overlap(part.range(), range).size();
  }
  return bytes == range.size() ? piece : nullptr;
}

template <Backend B>
void read_piece(const Store<B>& store, Piece<B>& piece, Range range, std::byte* to) {
  std::optional<HostPages> staging;
  std::byte* storage = piece.slab ? piece.slab->data() : nullptr;
  if (piece.extent) {
    storage = staging.emplace(piece.extent->size()).data();
    piece.extent->read({storage, piece.stored}, store.key());
  }
  std::vector<std::byte> unpacked(piece.packed ? frame_bytes : 0);
  for (const Part& part : piece.parts_in(range)) {
    if (piece.packed) unpack_frame(part.frame(unpacked.data(), storage));
    const std::byte* from = piece.packed ? unpacked.data() : storage + part.at;
    const Range wanted = overlap(part.range(), range);
    std::memcpy(to + (wanted.begin - range.begin), from + (wanted.begin - part.offset),
                wanted.size());
  }
}

template <Backend B>
void read_backup(const Store<B>& store, const Span<B>& span, Range range, std::byte* to) {
  cut_at(store.window_size(), range, [&](Range run) {
    Piece<B>* piece = piece_holding(span, run, Saved::current);
    if (piece == nullptr) {
      fail(Cause::invalid_state,
           "read_backup: " + quoted_tag(span.tag.name) +
               (span.tag.paused ? " did not keep all of those bytes" : " is not paused"));
    }
    read_piece(store, *piece, run, to + (run.begin - range.begin));
  });
}

/// Empty unless the bytes lie plain and in one run in host memory.
template <Backend B>
std::span<const std::byte> view_backup(const Store<B>& store, const Span<B>& span, Range range,
                                       Saved saved) {
  const std::byte* start = nullptr;
  bool whole = true;
  cut_at(store.window_size(), range, [&](Range run) {
    Piece<B>* piece = piece_holding(span, run, saved);
    whole = whole && piece != nullptr && piece->slab && !piece->packed;
    if (!whole) return;
    const Part& first = piece->parts_in(run).front();
    const std::byte* data = piece->slab->data() + first.at + (run.begin - first.offset);
    if (start == nullptr) start = data;
    whole = address_of(data) - address_of(start) == run.begin - range.begin;
  });
  return whole ? std::span{start, range.size()} : std::span<const std::byte>{};
}

}  // namespace vmm::detail
