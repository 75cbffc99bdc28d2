#pragma once

#include <cstddef>

#include "suite/streamer_rig.hpp"
#include "unit/small.hpp"

namespace vmm::test {

/// `small::Fake`, with no kernels of its own.
struct KernelFree : small::Fake {};

}  // namespace vmm::test

template <>
inline constexpr bool vmm::detail::has_host_streams<vmm::test::KernelFree> = false;

namespace vmm::test {

/// An arena and a model of layers of four pages, on `small_machine`. `Faults` must exist.
template <Backend B>
struct SmallModelRig : Rig<B> {
  explicit SmallModelRig(std::size_t layers) : model(layers, 4 * small::page) {}

  [[nodiscard]] WeightStreamer<B> make(std::size_t pages) {
    return {this->arena, "weights", model.layers, fixed_speeds(model, pages * small::page)};
  }

  ModelBytes model;
  Stream<B> stream{this->gpu};
  LayerObserver<B> observer{this->gpu, model};
};

}  // namespace vmm::test
