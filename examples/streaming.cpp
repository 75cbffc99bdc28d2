// A model of 48 MiB runs in 16 MiB of device memory: eagerly, as one graph, and after a pause.

#include <cstddef>
#include <vector>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  const vmm::Device<vmm::Host> gpu{0};
  const vmm::Stream stream{gpu};
  vmm::PausableArena arena{gpu, {.quota = vmm::Quota{32_MiB}}};

  // Every byte of layer i is i + 1.
  std::vector<std::vector<std::byte>> weights(12);
  for (std::size_t i = 0; i < 12; ++i) weights[i].assign(4_MiB, static_cast<std::byte>(i + 1));

  std::vector<vmm::StreamedLayer> layers;
  layers.reserve(weights.size());
  for (const std::vector<std::byte>& bytes : weights) {
    layers.push_back(
        {.size = bytes.size(), .parts = {{.size = bytes.size(), .data = bytes.data()}}});
  }
  vmm::WeightStreamer streamer{arena, "weights", layers, {.device_bytes = 16_MiB}};
  weights.clear();  // The streamer has its own copy.

  // This stands for a layer's kernels. It adds the layer's last byte to the result.
  int result = 0;
  const auto launch_layer = [&](vmm::Host::Stream on, std::size_t i) {
    const auto* bytes = static_cast<const std::byte*>(streamer.data(i));
    vmm::Host::launch(on, [&result, bytes] { result += static_cast<int>(bytes[4_MiB - 1]); });
  };

  const auto pass = [&] {
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const auto in_use = streamer.use(stream, i);
      launch_layer(stream, i);
    }
  };
  pass();

  streamer.tune(pass);
  streamer.set_budget(24_MiB);

  vmm::Host::begin_capture(stream);  // On a GPU: cudaStreamBeginCapture.
  pass();
  const vmm::Host::Graph graph = vmm::Host::end_capture(stream);

  arena.pause("weights");
  arena.resume("weights");
  {
    const auto replaying = streamer.use_in_replay(stream);
    vmm::Host::launch(stream, graph);  // On a GPU: cudaGraphLaunch.
  }
  stream.synchronize();
  return result == 3 * (12 * 13 / 2) ? 0 : 1;
}
