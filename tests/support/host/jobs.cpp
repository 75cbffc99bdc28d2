#include "support/job.hpp"
#include "support/work.hpp"

namespace vmm::test {

Signal* start_backend(std::size_t count) { return new Signal[count]; }

/// Sanitizers on a busy machine are slow.
std::uint64_t gate_seconds() { return 20; }

void enqueue(NativeStream stream, const Job& job) {
  Host::launch(stream, [job] { run_on_cpu(job); });
}

Replay capture(NativeStream stream, const std::function<void()>& record) {
  Host::begin_capture(stream);
  try {
    record();
  } catch (...) {
    static_cast<void>(Host::end_capture(stream));
    throw;
  }
  return [graph = Host::end_capture(stream)](NativeStream on) { Host::launch(on, graph); };
}

Kernels backend_kernels() { return {}; }

}  // namespace vmm::test
