#include "dlpack_exports.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "methods.hpp"

namespace vmm::torch {
namespace {

using Deleter = void (*)(void* managed);

// The layouts of DLPack's structs. Each knows the name of its capsule, and the function of
// PyTorch's that makes it.

struct DlTensor {
  const std::byte* data;
  std::int32_t device_type, device;
  std::int32_t dimensions, type;
  const std::int64_t *shape, *strides;
  std::uint64_t offset;
};

struct DlManagedTensor {
  static constexpr const char* capsule = "dltensor";
  static constexpr const char* maker = "_to_dlpack";

  DlTensor tensor;
  void* context;
  Deleter deleter;
};

struct DlManagedTensorVersioned {
  static constexpr const char* capsule = "dltensor_versioned";
  static constexpr const char* maker = "_to_dlpack_versioned";

  std::array<std::uint32_t, 2> version;
  void* context;
  Deleter deleter;
  std::uint64_t flags;
  DlTensor tensor;
};

constexpr std::int32_t dl_cuda = 2;
constexpr std::int32_t dl_rocm = 10;

struct Export {
  const void* address;
  Deleter deleter;
};

std::mutex exports_mutex;
/// By the managed tensor. Never destroyed, because consumers still let go at exit.
auto& live_exports = *new std::unordered_map<void*, Export>;

/// Any thread may call it, with or without the GIL.
void end_export(void* managed) {
  std::unique_lock lock{exports_mutex};
  const Deleter deleter = live_exports.extract(managed).mapped().deleter;
  lock.unlock();
  deleter(managed);
}

template <class Managed>
void begin_export(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, Managed::capsule) == 0) return;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::capsule));
  const DlTensor& tensor = managed->tensor;
  if (tensor.device_type != dl_cuda && tensor.device_type != dl_rocm) return;
  const std::lock_guard lock{exports_mutex};
  live_exports.emplace(managed, Export{tensor.data + tensor.offset, managed->deleter});
  managed->deleter = end_export;
}

template <class Managed>
void wrap_maker(PyObject* module) {
  PyMethodDef& method = method_in(PyModule_GetDef(module)->m_methods, Managed::maker);
  if ((method.ml_flags & METH_KEYWORDS) == 0) throw std::runtime_error{"it takes no keywords"};
  static const auto original = function_cast<PyCFunctionWithKeywords>(method.ml_meth);
  const PyCFunctionWithKeywords wrapper = [](PyObject* self, PyObject* arguments,
                                             PyObject* keywords) -> PyObject* {
    python::Ref capsule = python::Ref::adopt(original(self, arguments, keywords));
    if (!capsule || !python::attempt([&] { begin_export<Managed>(capsule.get()); })) return nullptr;
    return capsule.release();
  };
  method.ml_meth = function_cast<PyCFunction>(wrapper);
}

}  // namespace

void watch_dlpack_exports(PyObject* module) {
  wrap_maker<DlManagedTensor>(module);
  wrap_maker<DlManagedTensorVersioned>(module);
}

std::vector<const void*> dlpack_exports() {
  const std::lock_guard lock{exports_mutex};
  std::vector<const void*> addresses;
  addresses.reserve(live_exports.size());
  for (const auto& entry : live_exports) addresses.push_back(entry.second.address);
  return addresses;
}

}  // namespace vmm::torch
