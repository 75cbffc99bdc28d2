// A model goes to sleep, wakes at the same addresses, and its captured graph still replays.

#include <cstddef>
#include <cstdio>
#include <functional>
#include <random>
#include <type_traits>
#include <vector>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

#if defined(VMM_BACKEND_CUDA)
#include <cuda_runtime_api.h>
#endif

using namespace vmm::literals;
using Backend = vmm::DefaultBackend;
using Stream = vmm::Stream<Backend>;

namespace {

/// Records what `work` queues on the stream, and returns a function that replays it. A capture that
/// fails replays nothing, which `main` notices.
std::function<void()> capture(const Stream& stream, const std::function<void()>& work) {
#if defined(VMM_BACKEND_CUDA)
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  work();
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&runnable, graph, 0);
  return [&stream, runnable] { cudaGraphLaunch(runnable, stream); };
#elif defined(VMM_BACKEND_HIP)
  hipGraph_t graph = nullptr;
  hipGraphExec_t runnable = nullptr;
  static_cast<void>(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
  work();
  static_cast<void>(hipStreamEndCapture(stream, &graph));
  static_cast<void>(hipGraphInstantiateWithFlags(&runnable, graph, 0));
  return [&stream, runnable] { static_cast<void>(hipGraphLaunch(runnable, stream)); };
#else
  vmm::Host::begin_capture(stream);
  work();
  return [&stream, graph = vmm::Host::end_capture(stream)] { vmm::Host::launch(stream, graph); };
#endif
}

void show(const char* moment, const vmm::PausableArena<Backend>& arena, double seconds = 0) {
  const vmm::Stats stats = arena.stats();
  std::printf("%-7s resident %-8s backup %-8s", moment,
              vmm::format_size(stats.resident_bytes).c_str(),
              vmm::format_size(stats.backup_bytes).c_str());
  // Host's free memory is the whole machine's, which the backup and other programs change too.
  if (!std::is_same_v<Backend, vmm::Host>) {
    std::printf(" free on the device %-10s",
                vmm::format_size(arena.device().memory_info().free).c_str());
  }
  if (seconds != 0) std::printf(" took %.1f ms", 1e3 * seconds);
  std::printf("\n");
}

}  // namespace

int main() {
  if (vmm::Device<Backend>::count() == 0) return 77;  // The usual status for "skipped".
  const vmm::Device<Backend> gpu{0};
  std::printf("Backend: %s\n", Backend::name);

  vmm::PausableArena arena{gpu};
  arena.configure("kv", {.contents = vmm::Contents::discard});
  const vmm::Buffer weights = arena.allocate(256_MiB, "weights");
  const vmm::Buffer kv = arena.allocate(512_MiB, "kv");

  std::vector<std::mt19937::result_type> layer(1_MiB);
  std::mt19937 random;
  for (auto& word : layer) word = random();
  const std::size_t layer_bytes = layer.size() * sizeof layer[0];
  gpu.copy(weights.data(), layer.data(), layer_bytes);

  // The graph holds the raw addresses of both buffers.
  const Stream stream{gpu};
  const auto replay = capture(stream, [&] { stream.copy(kv.data(), weights.data(), layer_bytes); });

  show("awake", arena);
  show("asleep", arena, arena.pause().total_seconds);
  show("awake", arena, arena.resume().total_seconds);

  replay();
  stream.synchronize();
  decltype(layer) result(layer.size());
  gpu.copy(result.data(), kv.data(), layer_bytes);
  std::puts(result == layer ? "The graph replayed with the right result." : "The result is WRONG.");
  return result == layer ? 0 : 1;
}
