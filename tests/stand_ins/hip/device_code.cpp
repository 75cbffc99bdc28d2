// A program with kernels registers them as it starts. The stand-in lets it, but can run none.

#include "stand_ins/hip/runtime.hpp"

// The compiler fixes these names. Nothing reads their arguments, so they declare none.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
void* __hipRegisterFatBinary() { return nullptr; }
void __hipRegisterFunction() {}
void __hipRegisterVar() {}
void __hipUnregisterFatBinary() {}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace vmm::stand_in {
extern "C" {

hipError_t hipFuncGetAttributes(hipFuncAttributes* /*attributes*/, const void* /*kernel*/) {
  return serve(__func__, [](RuntimeLock&) { refuse(hipErrorNotSupported); });
}

// NOLINTNEXTLINE(bugprone-reserved-identifier)
hipError_t __hipPopCallConfiguration(dim3* /*blocks*/, dim3* /*threads*/, std::size_t* /*shared*/,
                                     hipStream_t* /*stream*/) {
  return serve(__func__, [](RuntimeLock&) { refuse(hipErrorNotSupported); });
}

/// Only the tests' kernels need it.
hipError_t hipHostMalloc(void** /*address*/, std::size_t /*size*/, unsigned /*flags*/) {
  return serve(__func__, [](RuntimeLock&) { refuse(hipErrorNotSupported); });
}

hipError_t hipLaunchKernel(const void* /*kernel*/, dim3 /*blocks*/, dim3 /*threads*/,
                           void** /*arguments*/, std::size_t /*shared*/, hipStream_t /*stream*/) {
  return serve(__func__, [](RuntimeLock&) { refuse(hipErrorNotSupported); });
}

}  // extern "C"
}  // namespace vmm::stand_in
