#pragma once

// Which bytes of a span a pause keeps, and the pieces that they make.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "vmm/backup/backup.hpp"
#include "vmm/detail/allocator/books.hpp"
#include "vmm/tag_options.hpp"

namespace vmm::detail {

/// `unused` is by address. The books are locked.
template <Backend B>
std::vector<Range> kept_ranges(const Span<B>& span, Contents contents,
                               const RangeMap<bool>& unused) {
  using Kind = typename Span<B>::Kind;
  const bool keeps = is_kept(contents);
  std::vector<Range> kept;
  const auto keep_used = [&, base = address_of(span.data)](Range range) {
    unused.for_each({base + range.begin, base + range.end}, [&](Range part, bool is_unused) {
      if (!is_unused) append(kept, {part.begin - base, part.end - base});
    });
  };
  const auto keep = [&](Range range) {
    if (span.kind != Kind::growable) return keep_used(range);
    for (const Range committed : span.chunks.committed(range)) {
      keep_used(overlap(range, committed));
    }
  };
  for (const Block* block = span.first; block != nullptr; block = block->after) {
    if (!block->is_occupied()) continue;
    const std::size_t begin = block->range().begin;
    if (block->notes) {
      block->notes->marks.for_each({0, Books<B>::extent_of(*block)}, [&](Range part, Mark mark) {
        if (mark == Mark::keep || (keeps && mark == Mark::inherit)) {
          keep({begin + part.begin, begin + part.end});
        }
      });
    } else if (keeps) {
      // With their padding, small buffers that are neighbours make one copy.
      keep({begin, begin + (span.kind == Kind::fixed ? block->requested : block->size)});
    }
  }
  return kept;
}

/// Calls `visit(part)` for each part of `range` between multiples of `unit`.
template <class Visit>
void cut_at(std::size_t unit, Range range, Visit visit) {
  while (range.begin < range.end) {
    const std::size_t end = std::min(round_down(range.begin, unit) + unit, range.end);
    visit(Range{range.begin, end});
    range.begin = end;
  }
}

/// Makes the pieces of a backup describe the `kept` bytes. Current pieces stay as they are, and
/// others keep their storage, and their digests if their parts are the same.
template <Backend B>
void plan_pieces(const Store<B>& store, Backup<B>& backup, const std::vector<Range>& kept) {
  std::map<std::size_t, std::vector<Part>> wanted;
  for (const Range range : kept) {
    cut_at(store.window_size(), overlap(range, {backup.released(), unlimited}), [&](Range run) {
      if (const Piece<B>* piece = backup.piece_at(run.begin); piece && piece->current) return;
      std::vector<Part>& parts = wanted[round_down(run.begin, store.window_size())];
      cut_at(store.part_size(), run, [&](Range part) {
        const auto size = static_cast<std::uint32_t>(part.size());
        parts.push_back({.offset = part.begin, .size = size, .live = size});
      });
    });
  }
  backup.drop_if([&](std::size_t start, const Piece<B>& piece) {
    return !piece.current && !wanted.contains(start);
  });
  for (auto& [start, parts] : wanted) {
    Piece<B>& piece = backup.pieces()[start];
    piece.retained = false;
    if (std::equal(parts.begin(), parts.end(), piece.parts.begin(), piece.parts.end(),
                   [](const Part& a, const Part& b) { return a.range() == b.range(); })) {
      for (Part& part : piece.parts) part.live = part.size;
    } else {
      piece.parts.swap(parts);
      piece.digested = false;
    }
  }
}

}  // namespace vmm::detail
