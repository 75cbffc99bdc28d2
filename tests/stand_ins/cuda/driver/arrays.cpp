// Arrays, as far as they take memory and hold bytes. The handle of one is the address of its bytes.

#include <cuda.h>

#include <algorithm>
#include <cstddef>

namespace vmm::cuda_stand_in {
namespace {

/// 0 for the formats that are not plain numbers.
std::size_t size_of_format(CUarray_format format) {
  switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8: return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF: return 2;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT: return 4;
    default: return 0;
  }
}

CUdeviceptr bytes_of_array(CUarray array) { return reinterpret_cast<CUdeviceptr>(array); }

}  // namespace

extern "C" {

CUresult cuArrayCreate(CUarray* array, const CUDA_ARRAY_DESCRIPTOR* shape) {
  if (array == nullptr || shape == nullptr) return CUDA_ERROR_INVALID_VALUE;
  const std::size_t elements = shape->Width * std::max<std::size_t>(shape->Height, 1);
  CUdeviceptr address = 0;
  const CUresult result =
      cuMemAlloc(&address, elements * shape->NumChannels * size_of_format(shape->Format));
  if (result == CUDA_SUCCESS) *array = reinterpret_cast<CUarray>(address);
  return result;
}

CUresult cuArrayDestroy(CUarray array) {
  return array != nullptr ? cuMemFree(bytes_of_array(array)) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuMemcpyDtoA(CUarray to, std::size_t offset, CUdeviceptr from, std::size_t size) {
  return cuMemcpyDtoD(bytes_of_array(to) + offset, from, size);
}

CUresult cuMemcpyAtoH(void* to, CUarray from, std::size_t offset, std::size_t size) {
  return cuMemcpyDtoH(to, bytes_of_array(from) + offset, size);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
