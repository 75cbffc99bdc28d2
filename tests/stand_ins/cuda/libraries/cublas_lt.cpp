// cuBLASLt: products that use their memory and compute nothing.

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "stand_ins/cuda/libraries/matrix.hpp"

namespace vmm::cuda_stand_in {
namespace {

struct ProductDescription {
  const void* bias = nullptr;
};

struct Preference {
  std::size_t max_workspace_size = 0;
};

template <class T, class Handle>
cublasStatus_t create_object(Handle* handle, const T& value) {
  *handle = reinterpret_cast<Handle>(new T{value});
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
T& object_at(void* handle) {
  return *static_cast<T*>(handle);
}

template <class T>
cublasStatus_t destroy_object(void* handle) {
  delete static_cast<T*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t set_attribute(T& attribute, const void* value, std::size_t size) {
  if (size != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&attribute, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

std::size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t /*compute*/, cudaDataType_t /*scale*/) {
  return create_object(description, ProductDescription{});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return destroy_object<ProductDescription>(description);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, std::size_t size) {
  if (attribute != CUBLASLT_MATMUL_DESC_BIAS_POINTER) return CUBLAS_STATUS_SUCCESS;
  return set_attribute(object_at<ProductDescription>(description).bias, value, size);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t columns,
                                          std::int64_t leading_dimension) {
  return create_object(layout, MatrixLayout{type, static_cast<std::int64_t>(rows),
                                            static_cast<std::int64_t>(columns), leading_dimension});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy_object<MatrixLayout>(layout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, std::size_t size) {
  auto& matrix = object_at<MatrixLayout>(layout);
  switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return set_attribute(matrix.batch_count, value, size);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
      return set_attribute(matrix.batch_stride, value, size);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create_object(preference, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy_object<Preference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, std::size_t size) {
  if (attribute != CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return CUBLAS_STATUS_SUCCESS;
  return set_attribute(object_at<Preference>(preference).max_workspace_size, value, size);
}

/// The one algorithm wants all the workspace that it may have.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*description*/, cublasLtMatrixLayout_t /*a*/,
    cublasLtMatrixLayout_t /*b*/, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
    cublasLtMatmulPreference_t preference, int /*wanted*/, cublasLtMatmulHeuristicResult_t* results,
    int* count) {
  *results = {};
  results->workspaceSize = object_at<Preference>(preference).max_workspace_size;
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description,
                              const void* /*alpha*/, const void* a, cublasLtMatrixLayout_t layout_a,
                              const void* b, cublasLtMatrixLayout_t layout_b, const void* /*beta*/,
                              const void* c, cublasLtMatrixLayout_t layout_c, void* d,
                              cublasLtMatrixLayout_t layout_d,
                              const cublasLtMatmulAlgo_t* /*algorithm*/, void* workspace,
                              std::size_t workspace_size, cudaStream_t stream) {
  const auto& output = object_at<MatrixLayout>(layout_d);
  const MatrixLayout bias{output.type, output.rows, 1};
  return launch_product({.inputs = {object_at<MatrixLayout>(layout_a).range_at(a),
                                    object_at<MatrixLayout>(layout_b).range_at(b),
                                    object_at<MatrixLayout>(layout_c).range_at(c),
                                    bias.range_at(object_at<ProductDescription>(description).bias)},
                         .output = output.range_at(d),
                         .workspace = {workspace, workspace_size}},
                        stream);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
