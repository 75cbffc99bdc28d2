#pragma once

#include <cstddef>

#include "vmm/detail/codec/codec.hpp"
#include "vmm/detail/codec/packing.hpp"

namespace vmm::detail {

/// For floating-point and repeated values: see docs/coding.md.
inline Codec packing_codec() {
  Codec codec{};  // One by one: nvcc mistranslates lambdas in designated initialisers.
  codec.is_selected = [](const TagOptions& options) { return options.pack; };
  codec.measure = [](const Kernels& kernels, Frame* frames, std::size_t count, PackedOn /*unused*/,
                     void* stream) { kernels.measure(frames, count, stream); };
  codec.encode = [](const Kernels& kernels, Frame* frames, std::size_t count, PackedOn where,
                    void* stream) { kernels.pack(frames, count, where, stream); };
  codec.decode = [](const Kernels& kernels, Frame* frames, std::size_t count, PackedOn where,
                    void* stream) { kernels.unpack(frames, count, where, stream); };
  codec.decode_on_cpu = unpack_frame;
  return codec;
}

}  // namespace vmm::detail
