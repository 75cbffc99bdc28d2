// A model that is larger than its device memory, beside the same model resident.
//
//   bench_streaming [--layers n] [--layer-size size] [--reads n] [unpack|decode|prefill]...
//
// The work on a layer adds up its words: once for a step of decoding, and `--reads` times for a
// prefill. The sums of every timed pass are compared with those of the resident model.

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/link.cuh"
#include "vmm/coding/gpu_kernels.cuh"

namespace bench {
namespace {

using Streamer = vmm::WeightStreamer<vmm::Cuda>;

__global__ void add_up(const uint4* weights, std::size_t count, unsigned* total) {
  unsigned sum = 0;
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
#pragma unroll 4
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
    const uint4 words = weights[i];
    sum += (words.x + 3 * words.y + 5 * words.z + 7 * words.w) * static_cast<unsigned>(2 * i + 1);
  }
  for (unsigned distance = 16; distance != 0; distance /= 2)
    sum += __shfl_down_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

class StreamingBenchmark {
 public:
  StreamingBenchmark(int argc, char** argv)
      : harness_(argc, argv, {{"--layers", "40"}, {"--layer-size", "672m"}, {"--reads", "41"}}) {
    for (const vmm::Buffer& buffer : model_.buffers()) {
      layers_.push_back({buffer.size(), {{0, buffer.size(), buffer.data()}}});
    }
  }

  void run() {
    harness_.run(hardware(), {{"unpack", [&] { unpack(); }},
                              {"decode", [&] { decode(); }},
                              {"prefill", [&] { prefill(); }}});
  }

 private:
  using Pass = std::function<void()>;

  [[nodiscard]] std::size_t budget_for(double times) const {
    return static_cast<std::size_t>(static_cast<double>(model_.size()) / times);
  }

  /// The kernel alone, on layers that are packed in device memory.
  void unpack() {
    Streamer streamer{
        arena_, "streamed", layers_, {.device_bytes = budget_for(1.2), .host_bytes = 0}};
    double bytes = 0;
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      if (streamer.place(i) == vmm::LayerPlace::device) bytes += static_cast<double>(layer_size_);
    }
    const Samples seconds = time([&] {
      for (std::size_t i = 0; i < layers_.size(); ++i) streamer.use(stream_, i).end();
    });
    harness_.row("unpacking, for each GiB", seconds, {"ms", ms.size * bytes / 1_GiB});
    harness_.reference_row("as the streamer measured it",
                           Samples{1_GiB / streamer.stats().speeds.unpack}, ms);
    harness_.reference_row("reading, for each GiB", time(resident_pass(1)),
                           {"ms", ms.size * static_cast<double>(model_.size()) / 1_GiB});
  }

  /// An offloader that does not pack must copy at least what does not fit, in every pass.
  void decode() {
    harness_.reference_row("resident", time_resident(1), ms);
    const std::size_t excess = model_.size() - budget_for(1.3);
    Streamer streamer{arena_, "streamed", layers_, {.device_bytes = budget_for(1.3)}};
    describe(streamer);
    const Unit copy{"L", link_.measure(Direction::to_device, excess)};
    harness_.reference_row("L: a copy of what does not fit", Samples{copy.size}, ms);
    compare("1.3 x the memory", streamer, 1, copy, 1 / 2.5);
  }

  void prefill() {
    const int reads = std::stoi(harness_.option("--reads"));
    const Samples resident = time_resident(reads);
    harness_.reference_row("resident", resident, ms);
    Streamer streamer{arena_, "streamed", layers_, {.device_bytes = budget_for(1.3)}};
    Samples tuning;
    tuning.time([&] { streamer.tune(streamed_pass(streamer, reads)); });
    harness_.row("tuning", tuning, ms);
    describe(streamer);
    compare("1.3 x the memory", streamer, reads, {"x", resident.median()}, 1.05);
    harness_.row("host memory, by what does not fit",
                 Samples{static_cast<double>(streamer.stats().host_bytes)},
                 {"x", static_cast<double>(model_.size() - budget_for(1.3))}, 0.7);

    streamer.forget_graphs();
    streamer.set_budget(budget_for(3));
    describe(streamer);
    const double copy = link_.measure(Direction::to_device, streamer.stats().copied_bytes);
    harness_.reference_row("a copy of its packed bytes", Samples{copy}, ms);
    compare("3 x the memory", streamer, reads, {"x", std::max(resident.median(), copy)}, 1.05);
  }

  void describe(const Streamer& streamer) const {
    std::string places;
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      places += ".DHF"[static_cast<std::size_t>(streamer.place(i))];
    }
    const vmm::StreamingStats stats = streamer.stats();
    std::printf("  %s (D: packed on the device, H: host), %s and %s, planned %.1f ms\n",
                places.c_str(), vmm::format_size(stats.device_bytes).c_str(),
                vmm::format_size(stats.host_bytes).c_str(), stats.pass_seconds / ms.size);
  }

  void launch_layer(const void* data, std::size_t layer, int reads) const {
    for (int read = 0; read < reads; ++read) {
      add_up<<<2048, 256, 0, stream_.native()>>>(static_cast<const uint4*>(data),
                                                 layer_size_ / sizeof(uint4),
                                                 static_cast<unsigned*>(sums_.data()) + layer);
    }
    check(cudaGetLastError());
  }

  [[nodiscard]] Pass resident_pass(int reads) const {
    return [this, reads] {
      for (std::size_t i = 0; i < layers_.size(); ++i) {
        launch_layer(model_.buffers()[i].data(), i, reads);
      }
    };
  }

  [[nodiscard]] Pass streamed_pass(Streamer& streamer, int reads) const {
    return [this, &streamer, reads] {
      for (std::size_t i = 0; i < layers_.size(); ++i) {
        const auto in_use = streamer.use(stream_, i);
        launch_layer(streamer.data(i), i, reads);
      }
    };
  }

  [[nodiscard]] Pass as_graph(const Pass& pass) const {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    pass();
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream_, &graph));
    cudaGraphExec_t made = nullptr;
    check(cudaGraphInstantiate(&made, graph));
    check(cudaGraphDestroy(graph));
    const std::shared_ptr<CUgraphExec_st> exec{made, cudaGraphExecDestroy};
    return [this, exec] { check(cudaGraphLaunch(exec.get(), stream_)); };
  }

  /// The first pass is not timed, since nothing has prefetched for it.
  Samples time(const Pass& pass) const {
    device_.fill(sums_.data(), std::byte{0}, sums_.size());
    const auto run_and_wait = [&] {
      pass();
      stream_.synchronize();
    };
    run_and_wait();
    Samples samples;
    for (int i = 0; i < harness_.repeats(); ++i) samples.time(run_and_wait);
    return samples;
  }

  [[nodiscard]] std::vector<unsigned> sums() const {
    std::vector<unsigned> values(layers_.size());
    device_.copy(values.data(), sums_.data(), sums_.size());
    return values;
  }

  Samples time_resident(int reads) {
    const Samples samples = time(resident_pass(reads));
    resident_sums_ = sums();
    return samples;
  }

  void compare(const std::string& name, Streamer& streamer, int reads, Unit unit, double target) {
    const auto row = [&](const std::string& title, const Pass& pass) {
      const Samples samples = time(pass);
      if (sums() != resident_sums_) throw std::runtime_error(title + ": a layer had wrong bytes");
      harness_.row(title, samples, unit, target);
    };
    row(name, streamed_pass(streamer, reads));
    row(name + ", as one graph", as_graph(streamed_pass(streamer, reads)));
  }

  Harness harness_;
  std::size_t layer_count_ = std::stoul(harness_.option("--layers"));
  std::size_t layer_size_ = vmm::parse_size(harness_.option("--layer-size"));
  Device device_{0};
  Link link_{device_, 1_GiB};
  vmm::Stream<vmm::Cuda> stream_{device_};
  Arena arena_{device_, {.kernels = vmm::gpu_kernels()}};
  Model model_{arena_, "resident", std::vector(layer_count_, layer_size_), Data::bf16};
  vmm::Buffer sums_ = arena_.allocate(layer_count_ * sizeof(unsigned));
  std::vector<vmm::StreamedLayer> layers_;
  std::vector<unsigned> resident_sums_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main<bench::StreamingBenchmark>(argc, argv); }
