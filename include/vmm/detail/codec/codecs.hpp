#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "vmm/detail/codec/codec.hpp"
#include "vmm/detail/codec/packing_codec.hpp"

namespace vmm::detail {

/// Every codec. A tag gets the first that its options select.
inline constexpr std::array codecs{
    packing_codec,
};

/// An index into `codecs`, or `plain` for bytes that are stored as they are.
enum class CodecId : std::uint8_t { plain = 0xff };

/// `id` is not `plain`.
inline Codec codec_of(CodecId id) { return codecs.at(static_cast<std::size_t>(id))(); }

inline CodecId select_codec(const TagOptions& options) {
  for (std::size_t i = 0; i < codecs.size(); ++i) {
    if (codecs.at(i)().is_selected(options)) return static_cast<CodecId>(i);
  }
  return CodecId::plain;
}

}  // namespace vmm::detail
