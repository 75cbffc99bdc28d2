// Times pairs of an allocation and its free, for command.py.
//
// Each line of input is "plain BYTES", "ordered BYTES" or "keep BYTES", and is answered with the
// microseconds of one round. Before the first there is no context.

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <iostream>
#include <stdexcept>
#include <string>

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorName(status)};
}

template <class Round>
double microseconds_of(Round round) {
  using Clock = std::chrono::steady_clock;
  constexpr int batch = 16;
  round();
  const auto start = Clock::now();
  for (int rounds = batch;; rounds += batch) {
    for (int i = 0; i < batch; ++i) round();
    const std::chrono::duration<double, std::micro> time = Clock::now() - start;
    if (time > std::chrono::milliseconds{15}) return time.count() / rounds;
  }
}

double measure(const std::string& kind, std::size_t bytes, cudaStream_t stream) {
  void* memory = nullptr;
  if (kind == "plain") {
    return microseconds_of([&] {
      check(cudaMalloc(&memory, bytes));
      check(cudaFree(memory));
    });
  }
  if (kind == "ordered") {
    return microseconds_of([&] {
      check(cudaMallocAsync(&memory, bytes, stream));
      check(cudaFreeAsync(memory, stream));
    });
  }
  if (kind != "keep") throw std::invalid_argument{"there is no \"" + kind + "\""};
  check(cudaMalloc(&memory, bytes));
  return 0;
}

}  // namespace

int main() try {
  int devices = 0;
  check(cudaGetDeviceCount(&devices));
  std::cout << "ready" << std::endl;

  cudaStream_t stream = nullptr;
  std::string kind;
  for (std::size_t bytes = 0; std::cin >> kind >> bytes;) {
    if (stream == nullptr) check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    const double microseconds = measure(kind, bytes, stream);
    check(cudaStreamSynchronize(stream));
    std::cout << microseconds << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << "allocation_loop: " << error.what() << '\n';
  return 1;
}
