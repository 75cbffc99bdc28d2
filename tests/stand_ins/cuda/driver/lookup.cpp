// Entry points and errors by name.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <iterator>
#include <string>
#include <string_view>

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
    VMM_ERROR(NOT_FOUND, "named symbol not found"),
    VMM_ERROR(NOT_READY, "device not ready"),
    VMM_ERROR(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    VMM_ERROR(UNSUPPORTED_LIMIT, "limit is not supported on this architecture"),
    VMM_ERROR(PEER_ACCESS_UNSUPPORTED, "peer access is not supported between these two devices"),
    VMM_ERROR(PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    VMM_ERROR(PEER_ACCESS_NOT_ENABLED, "peer access has not been enabled"),
    VMM_ERROR(CONTEXT_IS_DESTROYED, "context is destroyed"),
    VMM_ERROR(NOT_PERMITTED, "operation not permitted"),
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

/// A function that has several forms here, and the release of CUDA that brought one of them.
struct Form {
  std::string_view name;
  int since;
  const char* suffix;
};

constexpr Form forms[] = {
    {"cuCtxCreate", 12050, "_v4"},
    {"cuCtxCreate", 11040, "_v3"},
    {"cuCtxGetDevice", 13000, "_v2"},
    {"cuCtxGetDevice", 0, ""},
    {"cuCtxSynchronize", 13000, "_v2"},
    {"cuCtxSynchronize", 0, ""},
    {"cuStreamGetCtx", 12050, "_v2"},
    {"cuStreamGetCtx", 0, ""},
    {"cuGetProcAddress", 12000, "_v2"},
    {"cuGetProcAddress", 0, ""},
    {"cuMulticastBindMem", 13010, "_v2"},
    {"cuMulticastBindMem", 0, ""},
    {"cuMulticastBindAddr", 13010, "_v2"},
    {"cuMulticastBindAddr", 0, ""},
    {"cuDevicePrimaryCtxRelease", 11000, "_v2"},
    {"cuDevicePrimaryCtxRelease", 0, ""},
    {"cuDevicePrimaryCtxReset", 11000, "_v2"},
    {"cuDevicePrimaryCtxReset", 0, ""},
    {"cuStreamGetCaptureInfo", 12030, "_v3"},
};

std::string versioned_name(const std::string& name, int version) {
  const auto* form = std::ranges::find_if(
      forms, [&](const Form& one) { return one.name == name && one.since <= version; });
  return name + (form != std::end(forms) ? form->suffix : "_v2");
}

/// Every name is found, because PyTorch asserts that for many that it never calls.
void* find_entry_point(const std::string& name, int version, cuuint64_t flags) {
  // By its path, since under `vmm run` another library has its name.
  static void* const library = [] {
    Dl_info own{};
    ::dladdr(reinterpret_cast<void*>(&unsupported_entry_point), &own);
    return ::dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  const bool is_per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  for (const std::string& symbol : {versioned_name(name, version), name}) {
    for (const char* suffix : {"_ptsz", "_ptds", ""}) {
      if (*suffix != '\0' && !is_per_thread) continue;
      if (void* address = ::dlsym(library, (symbol + suffix).c_str())) return address;
    }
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
CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t flags) {
  *address = find_entry_point(name, version, flags);
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char* name, void** address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  if (status != nullptr) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return cuGetProcAddress(name, address, version, flags);
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
