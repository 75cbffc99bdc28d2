// Exports buffers in the layout of DLPack 1.0. The deleters are native code, because Python frees
// arrays after it can no longer run callbacks.

#include <dlfcn.h>

#include <cstdint>

#include "handles.hpp"

using namespace vmm::c;

namespace {

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t dimensions = 1;
  std::uint8_t type_code = 1;  // Unsigned integers.
  std::uint8_t bits = 8;
  std::uint16_t lanes = 1;
  std::int64_t* shape = nullptr;
  std::int64_t* strides = nullptr;
  std::uint64_t byte_offset = 0;
};

struct Unversioned {
  Tensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags = 0;
  Tensor tensor;
};

template <class Managed>
Managed* export_as(const vmm_buffer& buffer) {
  struct Export {
    std::shared_ptr<vmm::Buffer> memory;
    std::int64_t size;
    std::int64_t stride = 1;
    Managed managed = {};
  };
  auto* owner = new Export{buffer.memory, static_cast<std::int64_t>(buffer.memory->size())};
  Managed& managed = owner->managed;
  managed.context = owner;
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->context); };
  managed.tensor = {.data = buffer.memory->data(),
                    .device_type = buffer.backend == "cuda"  ? 2
                                   : buffer.backend == "hip" ? 10
                                                             : 1,
                    .device_id = buffer.device,
                    .shape = &owner->size,
                    .strides = &owner->stride};
  return &managed;
}

/// A consumer renames the capsule when it takes the tensor over. Python's functions are looked up,
/// so that the library does not depend on Python.
template <class Managed>
void delete_unless_taken(void* capsule, const char* name) {
  static const auto has_name =
      reinterpret_cast<int (*)(void*, const char*)>(::dlsym(RTLD_DEFAULT, "PyCapsule_IsValid"));
  static const auto contents = reinterpret_cast<void* (*)(void*, const char*)>(
      ::dlsym(RTLD_DEFAULT, "PyCapsule_GetPointer"));
  if (has_name == nullptr || contents == nullptr || has_name(capsule, name) == 0) return;
  auto* managed = static_cast<Managed*>(contents(capsule, name));
  managed->deleter(managed);
}

}  // namespace

vmm_status vmm_buffer_to_dlpack(const vmm_buffer* buffer, int major_version, void** tensor) {
  return produce(tensor, [&]() -> void* {
    if (major_version == 0) return export_as<Unversioned>(required(buffer, "buffer"));
    return export_as<Versioned>(required(buffer, "buffer"));
  });
}

void vmm_dlpack_capsule_destructor(void* capsule) {
  delete_unless_taken<Unversioned>(capsule, "dltensor");
  delete_unless_taken<Versioned>(capsule, "dltensor_versioned");
}
