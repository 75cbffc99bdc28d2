// cuBLAS: products that use their memory and compute nothing.

#include <cublas_v2.h>

#include <cstddef>
#include <utility>

#include "stand_ins/cuda/libraries/matrix.hpp"

struct cublasContext {
  cudaStream_t stream = nullptr;
  CudaStandInRange workspace{};
  cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointer_mode = CUBLAS_POINTER_MODE_HOST;
};

namespace vmm::cuda_stand_in {
namespace {

MatrixLayout before(cublasOperation_t operation, MatrixLayout layout) {
  if (operation != CUBLAS_OP_N) std::swap(layout.rows, layout.columns);
  return layout;
}

template <class T>
cublasStatus_t assign(T& to, const T& value) {
  to = value;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

/// The real one allocates, which breaks a capture. So does this.
cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  void* memory = nullptr;
  if (cuMemHostAlloc(&memory, 1, 0) != CUDA_SUCCESS) return CUBLAS_STATUS_NOT_INITIALIZED;
  return assign(*handle, new cublasContext);
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

/// As the real one does, it forgets the workspace.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->workspace = {};
  return assign(handle->stream, stream);
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* data, std::size_t size) {
  return assign(handle->workspace, {data, size});
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return assign(handle->math_mode, mode);
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  return assign(*mode, handle->math_mode);
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  return assign(handle->pointer_mode, mode);
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* mode) {
  return assign(*mode, handle->pointer_mode);
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
    const void* /*alpha*/, const void* a, cudaDataType type_a, int lda, long long stride_a,
    const void* b, cudaDataType type_b, int ldb, long long stride_b, const void* /*beta*/, void* c,
    cudaDataType type_c, int ldc, long long stride_c, int count, cublasComputeType_t /*compute*/,
    cublasGemmAlgo_t /*algorithm*/) {
  return launch_product({.inputs = {before(op_a, {type_a, m, k, lda, stride_a, count}).range_at(a),
                                    before(op_b, {type_b, k, n, ldb, stride_b, count}).range_at(b)},
                         .output = MatrixLayout{type_c, m, n, ldc, stride_c, count}.range_at(c),
                         .workspace = handle->workspace},
                        handle->stream);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType type_a, int lda, const void* b, cudaDataType type_b,
                            int ldb, const void* beta, void* c, cudaDataType type_c, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, type_a, lda, 0, b,
                                    type_b, ldb, 0, beta, c, type_c, ldc, 0, 1, compute, algorithm);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a,
                                         cublasOperation_t op_b, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long stride_a, const float* b, int ldb,
                                         long long stride_b, const float* beta, float* c, int ldc,
                                         long long stride_c, int count) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, CUDA_R_32F, lda,
                                    stride_a, b, CUDA_R_32F, ldb, stride_b, beta, c, CUDA_R_32F,
                                    ldc, stride_c, count, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                           int m, int n, int k, const float* alpha, const float* a, int lda,
                           const float* b, int ldb, const float* beta, float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta,
                                   c, ldc, 0, 1);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
