#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "suite/arena_rig.hpp"
#include "vmm/weight_streamer.hpp"

namespace vmm::test {

/// Layers, and the bytes that each must have. Each starts with weights and ends with random bytes,
/// and the zeros in between make it pack to about a third, and quickly.
struct ModelBytes {
  ModelBytes(std::size_t count, std::size_t layer_size, std::uint64_t seed = 1) {
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t size = layer_size - 1000 * i;
      const std::size_t head = std::min<std::size_t>(layer_size / 16, 40'000);
      const std::size_t tail = layer_size / 4 - 999 * i;
      Bytes& layer = bytes.emplace_back(size);
      std::ranges::copy(weight_bytes(head, 100 * seed + i), layer.begin());
      std::ranges::copy(pattern(tail, 100 * seed + 50 + i), layer.data() + size - tail);
      layers.push_back(
          {size, {{size - tail, tail, layer.data() + size - tail}, {0, head, layer.data()}}});
    }
  }
  ModelBytes(const ModelBytes&) = delete;
  ModelBytes& operator=(const ModelBytes&) = delete;

  [[nodiscard]] Bytes joined() const {
    Bytes all;
    for (const Bytes& layer : bytes) all.insert(all.end(), layer.begin(), layer.end());
    return all;
  }

  /// Makes the layers come from a file that holds `joined()`.
  void take_from(const FileRange& file) {
    std::uint64_t start = 0;
    for (StreamedLayer& layer : layers) {
      for (LayerPart& part : layer.parts) {
        part.data = nullptr;
        part.file = file;
        part.file.offset = start + part.offset;
      }
      start += layer.size;
    }
  }

  std::vector<Bytes> bytes;
  std::vector<StreamedLayer> layers;
};

/// Options whose plan does not depend on the machine. The work on a layer takes as long as the copy
/// of a whole one, so prefetching pays.
inline StreamingOptions fixed_speeds(const ModelBytes& model, std::size_t device_bytes) {
  const auto size = static_cast<double>(model.layers.front().size);
  return {.device_bytes = device_bytes,
          .layer_seconds = std::vector(model.layers.size(), 1.0),
          .speeds = {.link = size, .unpack = 20 * size, .file = size / 10}};
}

template <Backend B>
std::size_t layers_in(const WeightStreamer<B>& streamer, LayerPlace place) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < streamer.layer_count(); ++i) count += streamer.place(i) == place;
  return count;
}

/// Stands in for a model's kernels: it copies what each layer's addresses hold, in stream order.
template <Backend B>
class LayerObserver {
 public:
  LayerObserver(const Device<B>& device, const ModelBytes& model)
      : device_(device), model_(model), allocator_(device) {
    for (const Bytes& layer : model.bytes) seen_.push_back(allocator_.allocate(layer.size()));
  }

  void look(const WeightStreamer<B>& streamer, const Stream<B>& stream, std::size_t layer) const {
    stream.copy(seen_[layer].data(), streamer.data(layer), seen_[layer].size());
  }

  void use(WeightStreamer<B>& streamer, const Stream<B>& stream, std::size_t layer) const {
    LayerUse in_use = streamer.use(stream, layer);
    look(streamer, stream, layer);
    in_use.end();
  }

  void pass(WeightStreamer<B>& streamer, const Stream<B>& stream) const {
    for (std::size_t i = 0; i < seen_.size(); ++i) use(streamer, stream, i);
  }

  /// Waits for the device, and then forgets what it saw.
  [[nodiscard]] Comparison saw(std::size_t layer) const {
    device_.synchronize();
    const Buffer& seen = seen_[layer];
    Comparison result =
        same_bytes(download(device_, seen.data(), seen.size()), model_.bytes[layer]);
    if (!result) result.difference += " in layer " + std::to_string(layer);
    device_.fill(seen.data(), poison_byte, seen.size());
    return result;
  }

  [[nodiscard]] Comparison saw_all() const {
    Comparison all;
    for (std::size_t i = 0; i < seen_.size(); ++i) all.difference += saw(i).difference;
    return all;
  }

 private:
  Device<B> device_;
  const ModelBytes& model_;
  VmmAllocator<B> allocator_;
  std::vector<Buffer> seen_;
};

/// Whether `read` gives all of every layer.
template <Backend B>
Comparison reads_as(const WeightStreamer<B>& streamer, const ModelBytes& model) {
  Comparison all;
  for (std::size_t i = 0; i < model.bytes.size(); ++i) {
    Bytes bytes(model.bytes[i].size());
    streamer.read(bytes.data(), i, 0, bytes.size());
    all.difference += same_bytes(bytes, model.bytes[i]).difference;
  }
  return all;
}

}  // namespace vmm::test
