#pragma once

#include <cstddef>
#include <vector>

#include "vmm/file_range.hpp"
#include "vmm/size.hpp"

namespace vmm {

/// Some bytes of a layer, such as one tensor, and where they come from.
struct LayerPart {
  std::size_t offset = 0;  ///< In the layer.
  std::size_t size = 0;
  /// Host or device memory, which is read only while the streamer is constructed.
  const void* data = nullptr;
  /// Used if `data` is null. The streamer may keep it, and protects it from writers as `load` does.
  FileRange file = {};
};

/// Weights that are used together.
struct StreamedLayer {
  std::size_t size = 0;
  /// They must not overlap. Bytes that are in none are zeros.
  std::vector<LayerPart> parts = {};
  /// Layers that are in use at the same time need different numbers here. Each number takes as much
  /// device memory as the largest layer with it that is not resident.
  unsigned slot = 0;
  /// It is resident under every budget, so it can be read without a `use`, and written.
  bool always_resident = false;
};

/// Where a layer's bytes are kept.
enum class LayerPlace {
  resident,  ///< At its addresses.
  device,    ///< Packed, in device memory.
  host,      ///< In pinned host memory, and packed if the arena has kernels.
  file,      ///< In its files alone. This is for what host memory has no room for.
};

/// In bytes a second. The streamer measures those that are zero.
struct StreamingSpeeds {
  double link = 0;    ///< Of a copy from pinned host memory.
  double unpack = 0;  ///< Of filling a slot from device memory, by the bytes that are written.
  double file = 0;    ///< Of filling a slot from files.
};

struct StreamingOptions {
  /// The most device memory to take, for the layers, the slots and all else. Zero stands for the
  /// least that works. By default every layer is resident, since only the caller knows how much
  /// room its other work needs.
  std::size_t device_bytes = unlimited;
  /// The most host memory to keep layers in. The arena's cap and the machine's memory apply too.
  std::size_t host_bytes = unlimited;
  /// How long the device works on each layer: see `WeightStreamer::tune`. If it is empty, each is
  /// taken to be read once, as in decoding at batch 1.
  std::vector<double> layer_seconds = {};
  StreamingSpeeds speeds = {};
};

struct StreamingStats {
  std::size_t device_bytes = 0;        ///< All that counts against the budget.
  std::size_t host_bytes = 0;          ///< All that counts against `StreamingOptions::host_bytes`.
  std::size_t least_device_bytes = 0;  ///< The smallest budget, given enough host memory.
  std::size_t copied_bytes = 0;        ///< What crosses the link in one pass.
  double pass_seconds = 0;             ///< What the plan expects one pass to take.
  StreamingSpeeds speeds = {};         ///< As given or measured.
};

}  // namespace vmm
