#pragma once

// A small transformer's decode step, on cuBLAS. It knows nothing of vmm, only addresses.

#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace engine {

using Half = __nv_bfloat16;
using Graph = std::shared_ptr<CUgraphExec_st>;

constexpr int width = 4096;
constexpr int head_width = 128;
constexpr int layers = 16;
constexpr int vocabulary = 8192;

struct Layer {
  Half qkv[3 * width][width], out[width][width], up[2 * width][width], down[width][2 * width];
};
struct Embedding {
  Half rows[vocabulary][width];
};
/// What one token adds to the cache.
struct KvRow {
  Half key[layers][width], value[layers][width];
};

/// What passes from one kernel to the next.
struct Activations {
  alignas(256) std::byte cublas_workspace[32 << 20];
  float residual[width], product[3 * width];
  Half input[2 * width];
  int position;
};

template <class Status>
void check(Status status) {
  if (status != Status{}) throw std::runtime_error("CUDA gave " + std::to_string(status));
}

/// Roughly N(0, 0.02), as the sum of four uniform values.
static __global__ void generate(Half* weights, std::size_t count, std::uint64_t seed) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += 1 << 18) {
    std::uint64_t bits = (seed << 32) + i;
    for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
    float sum = -2;
    for (int part = 0; part < 4; ++part, bits >>= 16)
      sum += 0x1p-16F * static_cast<float>(bits & 0xffff);
    weights[i] = 0.0346F * sum;
  }
}

static __device__ float block_sum(float value) {
  __shared__ float parts[head_width];
  __syncthreads();
  parts[threadIdx.x] = value;
  __syncthreads();
  float sum = 0;
  for (const float part : parts) sum += part;
  return sum;
}

static __global__ void embed(Activations* a, const Embedding* embedding, int token, int position) {
  for (unsigned i = threadIdx.x; i < width; i += head_width)
    a->residual[i] = embedding->rows[token][i];
  a->position = position;
}

static __global__ void normalise(Activations* a) {
  float squares = 0;
  for (unsigned i = threadIdx.x; i < width; i += head_width)
    squares += a->residual[i] * a->residual[i];
  const float scale = rsqrtf(block_sum(squares) / width);
  for (unsigned i = threadIdx.x; i < width; i += head_width) a->input[i] = a->residual[i] * scale;
}

/// A block for each head.
static __global__ void attend(Activations* a, KvRow* cache, int layer) {
  const unsigned i = blockIdx.x * head_width + threadIdx.x;
  cache[a->position].key[layer][i] = a->product[width + i];
  cache[a->position].value[layer][i] = a->product[2 * width + i];
  float total = 0;
  float mixed = 0;
  for (int past = 0; past <= a->position; ++past) {
    const float score = block_sum(a->product[i] * float{cache[past].key[layer][i]});
    const float weight = expf(score * rsqrtf(head_width));
    total += weight;
    mixed += weight * float{cache[past].value[layer][i]};
  }
  a->input[i] = mixed / total;
}

static __global__ void activate(Activations* a) {
  const unsigned i = blockIdx.x * head_width + threadIdx.x;
  a->input[i] = a->product[i] / (1 + expf(-a->product[i]));
}

class Decoder {
 public:
  Decoder(cudaStream_t stream, void* activations, void* cache)
      : stream_(stream),
        a_(static_cast<Activations*>(activations)),
        cache_(static_cast<KvRow*>(cache)) {
    check(cublasCreate(&cublas_));
    check(cublasSetStream(cublas_, stream));
    check(cublasSetWorkspace(cublas_, a_->cublas_workspace, sizeof a_->cublas_workspace));
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { cublasDestroy(cublas_); }

  void begin(const void* embedding, int token, int position) const {
    embed<<<1, head_width, 0, stream_>>>(a_, static_cast<const Embedding*>(embedding), token,
                                         position);
  }

  /// One layer's work, with the addresses of its weights and of the cache built in.
  [[nodiscard]] Graph capture(const void* weights, int index) const {
    const auto* layer = static_cast<const Layer*>(weights);
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    normalise<<<1, head_width, 0, stream_>>>(a_);
    multiply(layer->qkv, 3 * width, width, a_->product, 0);
    attend<<<width / head_width, head_width, 0, stream_>>>(a_, cache_, index);
    multiply(layer->out, width, width, a_->residual, 1);
    normalise<<<1, head_width, 0, stream_>>>(a_);
    multiply(layer->up, 2 * width, width, a_->product, 0);
    activate<<<2 * width / head_width, head_width, 0, stream_>>>(a_);
    multiply(layer->down, width, 2 * width, a_->residual, 1);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&runnable, graph, 0));
    check(cudaGraphDestroy(graph));
    return {runnable, cudaGraphExecDestroy};
  }

  /// Waits for the step, and returns the token whose logit is furthest from zero.
  int end(const void* embedding, void* logits) const {
    normalise<<<1, head_width, 0, stream_>>>(a_);
    multiply(embedding, vocabulary, width, static_cast<float*>(logits), 0);
    int from_one = 0;
    check(cublasIsamax(cublas_, vocabulary, static_cast<float*>(logits), 1, &from_one));
    return from_one - 1;
  }

 private:
  /// result = matrix * input + keep * result
  void multiply(const void* matrix, int rows, int columns, float* result, float keep) const {
    const float one = 1;
    check(cublasGemmEx(cublas_, CUBLAS_OP_T, CUBLAS_OP_N, rows, 1, columns, &one, matrix,
                       CUDA_R_16BF, columns, a_->input, CUDA_R_16BF, columns, &keep, result,
                       CUDA_R_32F, rows, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

  cudaStream_t stream_;
  Activations* a_;
  KvRow* cache_;
  cublasHandle_t cublas_ = nullptr;
};

}  // namespace engine
