// Repeats a product until a line arrives, and prints how many different results it has had, as the
// Python programs of test_frameworks.py do. nvcc links the runtime statically.

#include <cublas_v2.h>
#include <poll.h>

#include <cstdio>
#include <cstdlib>
#include <set>

namespace {

constexpr int side = 4096;
constexpr int count = side * side;

void check(int code) {
  if (code != 0) std::exit(code);
}

__global__ void fill(float* values) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  values[i] = sinf(static_cast<float>(i % 1009));
}

bool has_input() {
  pollfd input{.fd = 0, .events = POLLIN, .revents = 0};
  return poll(&input, 1, 0) != 0;
}

}  // namespace

int main() {
  float* factor = nullptr;
  float* product = nullptr;
  cublasHandle_t cublas = nullptr;
  check(cudaMalloc(&factor, count * sizeof(float)));
  check(cudaMalloc(&product, count * sizeof(float)));
  check(cublasCreate(&cublas));
  fill<<<count / 256, 256>>>(factor);

  const auto run = [&] {
    const float one = 1;
    const float zero = 0;
    float sum = 0;
    check(cublasSgemm(cublas, CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, &one, factor, side,
                      factor, side, &zero, product, side));
    check(cublasSasum(cublas, count, product, 1, &sum));
    check(sum > 0 ? 0 : 1);
    return sum;
  };
  std::setbuf(stdout, nullptr);
  std::set<float> results{run()};
  std::printf("%zu\n", results.size());
  while (!has_input()) results.insert(run());
  std::printf("%zu\n", results.size());
  while (std::getchar() != EOF) continue;
}
