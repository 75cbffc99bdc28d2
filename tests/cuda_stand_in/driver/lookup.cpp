// Entry points and errors by name.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <iterator>
#include <string>

namespace vmm::cuda_stand_in {
namespace {

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

#define VMM_ERROR(name, description) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, description}

constexpr ErrorText error_texts[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    VMM_ERROR(INVALID_VALUE, "invalid argument"),
    VMM_ERROR(OUT_OF_MEMORY, "out of memory"),
    VMM_ERROR(NOT_INITIALIZED, "initialization error"),
    VMM_ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
    VMM_ERROR(INVALID_DEVICE, "invalid device ordinal"),
    VMM_ERROR(INVALID_CONTEXT, "invalid device context"),
    VMM_ERROR(OPERATING_SYSTEM, "OS call failed or operation not supported on this OS"),
    VMM_ERROR(INVALID_HANDLE, "invalid resource handle"),
    VMM_ERROR(ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    VMM_ERROR(NOT_READY, "device not ready"),
    VMM_ERROR(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    VMM_ERROR(HOST_MEMORY_ALREADY_REGISTERED, "the host memory is already registered"),
    VMM_ERROR(HOST_MEMORY_NOT_REGISTERED, "the host memory is not registered"),
    VMM_ERROR(NOT_SUPPORTED, "operation not supported"),
    VMM_ERROR(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    VMM_ERROR(STREAM_CAPTURE_INVALIDATED,
              "operation failed due to a previous error during capture"),
    VMM_ERROR(STREAM_CAPTURE_MERGE, "operation would merge two captures"),
    VMM_ERROR(STREAM_CAPTURE_UNMATCHED, "the capture was not begun in this stream"),
    VMM_ERROR(STREAM_CAPTURE_ISOLATION, "dependency created on uncaptured work"),
    VMM_ERROR(STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capturing stream"),
    VMM_ERROR(CAPTURED_EVENT, "the event was last recorded in a capturing stream"),
    VMM_ERROR(STREAM_CAPTURE_WRONG_THREAD, "the capture was begun by another thread"),
    VMM_ERROR(UNKNOWN, "unknown error"),
};

#undef VMM_ERROR

CUresult describe_error(CUresult code, const char* ErrorText::* field, const char** text) {
  const auto* found = std::ranges::find(error_texts, code, &ErrorText::code);
  *text = found != std::end(error_texts) ? found->*field : nullptr;
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult unsupported_entry_point() { return CUDA_ERROR_NOT_SUPPORTED; }

/// Every name is found, because PyTorch asserts that for many that it never calls.
void* find_entry_point(const std::string& name) {
  // By its path, since under `vmm run` another library has its name.
  static void* const library = [] {
    Dl_info own{};
    ::dladdr(reinterpret_cast<void*>(&unsupported_entry_point), &own);
    return ::dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  for (const char* suffix : {"_v2", ""}) {
    if (void* address = ::dlsym(library, (name + suffix).c_str())) return address;
  }
  return reinterpret_cast<void*>(&unsupported_entry_point);
}

}  // namespace

extern "C" {

CUresult cuGetErrorName(CUresult code, const char** text) {
  return describe_error(code, &ErrorText::name, text);
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  return describe_error(code, &ErrorText::description, text);
}

#undef cuGetProcAddress

// NOLINTNEXTLINE(readability-identifier-naming)
CUresult cuGetProcAddress(const char* name, void** address, int /*version*/, cuuint64_t /*flags*/) {
  *address = find_entry_point(name);
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char* name, void** address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  if (status != nullptr) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return cuGetProcAddress(name, address, version, flags);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
