// Work runs as kernels on a GPU. On the stand-in, whose memory the host can reach, it runs as host
// functions.

#include <deque>
#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>

#include "support/hip/device_jobs.hpp"
#include "support/hip/runtime.hpp"
#include "support/work.hpp"
#include "vmm/detail/backend/driver_error.hpp"
#include "vmm/detail/codec/cpu_kernels.hpp"

namespace vmm::test {
namespace {

/// A graph may run a task any number of times, so each is kept until exit. A task that throws is
/// taken for a fault.
void launch_on_host(void* stream, std::function<void()> task) {
  static std::mutex mutex;
  static auto* const tasks = new std::deque<std::function<void()>>;
  const std::lock_guard lock{mutex};
  const hipHostFn_t run = [](void* kept) { (*static_cast<std::function<void()>*>(kept))(); };
  const hipError_t result = hipLaunchHostFunc(static_cast<hipStream_t>(stream), run,
                                              &tasks->emplace_back(std::move(task)));
  if (result != hipSuccess) detail::fail_driver(result, hipGetErrorName(result), "a launch");
}

Jobs chosen_jobs() {
  if (find_stand_in() != nullptr) {
    return {.start = [](std::size_t count) { return new Signal[count]; },
            .enqueue = [](NativeStream stream,
                          const Job& job) { launch_on_host(stream, [job] { run_on_cpu(job); }); },
            .gate_seconds = 20,
            .kernels = detail::cpu_kernels<launch_on_host>()};
  }
  require_device();
#ifdef VMM_HAS_DEVICE_JOBS
  return device_jobs();
#else
  SKIP("it needs kernels, and the build found no HIP compiler");
  return {};
#endif
}

const Jobs& jobs() {
  static const Jobs chosen = chosen_jobs();
  return chosen;
}

}  // namespace

Signal* start_backend(std::size_t count) { return jobs().start(count); }

std::uint64_t gate_seconds() { return jobs().gate_seconds; }

void enqueue(NativeStream stream, const Job& job) { jobs().enqueue(stream, job); }

Replay capture(NativeStream stream, const std::function<void()>& record) {
  prepare_work();
  expect_hip(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal), "hipStreamBeginCapture");
  hipGraph_t graph = nullptr;
  try {
    record();
  } catch (...) {
    if (hipStreamEndCapture(stream, &graph) == hipSuccess) {
      static_cast<void>(hipGraphDestroy(graph));
    }
    static_cast<void>(hipGetLastError());
    throw;
  }
  expect_hip(hipStreamEndCapture(stream, &graph), "hipStreamEndCapture");
  hipGraphExec_t made = nullptr;
  const hipError_t result = hipGraphInstantiate(&made, graph, nullptr, nullptr, 0);
  static_cast<void>(hipGraphDestroy(graph));
  expect_hip(result, "hipGraphInstantiate");
  const std::shared_ptr<std::remove_pointer_t<hipGraphExec_t>> exec{made, hipGraphExecDestroy};
  return [exec](NativeStream on) { expect_hip(hipGraphLaunch(exec.get(), on), "hipGraphLaunch"); };
}

Kernels backend_kernels() { return jobs().kernels; }

}  // namespace vmm::test
