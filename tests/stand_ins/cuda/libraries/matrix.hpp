#pragma once

#include <cublas_v2.h>

#include <cstddef>
#include <cstdint>

#include "stand_ins/cuda/controls.hpp"

namespace vmm::cuda_stand_in {

/// The layout of a batch of column-major matrices, in elements.
struct MatrixLayout {
  cudaDataType type = CUDA_R_32F;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t leading_dimension = 0;
  std::int64_t batch_stride = 0;
  std::int32_t batch_count = 1;

  [[nodiscard]] std::int64_t element_size() const {
    switch (type) {
      case CUDA_R_64F: return 8;
      case CUDA_R_32F:
      case CUDA_R_32I: return 4;
      case CUDA_R_16F:
      case CUDA_R_16BF: return 2;
      default: return 1;
    }
  }

  /// From the first element to the last.
  [[nodiscard]] CudaStandInRange range_at(const void* data) const {
    if (data == nullptr || rows == 0 || columns == 0 || batch_count == 0) return {};
    const std::int64_t elements =
        (batch_count - 1) * batch_stride + (columns - 1) * leading_dimension + rows;
    return {data, static_cast<std::size_t>(elements * element_size())};
  }
};

inline cublasStatus_t launch_product(const CudaStandInKernel& kernel, cudaStream_t stream) {
  return launch_on_stand_in(&kernel, stream) == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS
                                                             : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // namespace vmm::cuda_stand_in
