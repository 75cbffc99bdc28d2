// Jobs run as host functions, so they need a runtime whose device memory the host can reach.

#include <hip/hip_runtime_api.h>

#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "support/job.hpp"
#include "support/work.hpp"

namespace vmm::test {
namespace {

void expect_hip(hipError_t result, const char* call) {
  if (result != hipSuccess) throw std::runtime_error{call + (": " + std::to_string(result))};
}

/// A graph may run a job any number of times, so each is kept until exit.
Job* keep_job(const Job& job) {
  static std::mutex mutex;
  static auto* const jobs = new std::deque<Job>;
  const std::lock_guard lock{mutex};
  return &jobs->emplace_back(job);
}

}  // namespace

Signal* start_backend(std::size_t count) { return new Signal[count]; }

std::uint64_t gate_seconds() { return 20; }

/// A fault is a host function that throws, which a stand-in runtime takes for one.
void enqueue(NativeStream stream, const Job& job) {
  const hipHostFn_t run = [](void* kept) { run_on_cpu(*static_cast<const Job*>(kept)); };
  expect_hip(hipLaunchHostFunc(stream, run, keep_job(job)), "hipLaunchHostFunc");
}

Replay capture(NativeStream stream, const std::function<void()>& record) {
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

Kernels backend_kernels() { return {}; }

}  // namespace vmm::test
