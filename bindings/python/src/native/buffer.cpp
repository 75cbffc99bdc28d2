// Allocating, copying, exporting and freeing.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "arena.hpp"
#include "host_memory.hpp"
#include "transfer.hpp"

namespace vmm::python {
namespace {

using BufferHandle = Handle<vmm_buffer, vmm_buffer_destroy>;

struct Buffer {
  void traverse(Visitor& visit) const { visit(arena.object()); }

  [[nodiscard]] std::shared_ptr<BufferHandle> live() const {
    if (!handle) refuse(VMM_INVALID_STATE, "the buffer was freed");
    return handle;
  }

  Held<Arena> arena;
  std::string tag;
  std::size_t size;
  /// Null once freed. A copy shares it, so that a free on another thread takes effect after that.
  std::shared_ptr<BufferHandle> handle = std::make_shared<BufferHandle>();
};

/// How a `DLManagedTensorVersioned` begins.
struct TensorHeader {
  static constexpr std::uint64_t read_only = 1;

  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(void*);
  std::uint64_t flags;
};

Ref allocate(const Held<Arena>& arena, std::size_t size, const std::string& tag,
             std::optional<void*> stream, std::size_t alignment) {
  auto buffer = std::make_unique<Buffer>(Buffer{arena, tag, size});
  if (stream) {
    acquire(*buffer->handle, vmm_buffer_create_async, arena->get(), size, *stream, tag.c_str());
  } else {
    acquire(*buffer->handle, vmm_buffer_create_aligned, arena->get(), size, alignment, tag.c_str());
  }
  return Object<Buffer>::wrap(std::move(buffer));
}

Ref allocate_with(const Held<Arena>& arena, std::size_t size, const std::string& tag,
                  std::size_t offloaded_bytes, std::size_t chunk_size) {
  const vmm_allocate_options options{sizeof options, offloaded_bytes, chunk_size};
  auto buffer = std::make_unique<Buffer>(Buffer{arena, tag, size});
  acquire(*buffer->handle, vmm_buffer_create_with, arena->get(), size, tag.c_str(), &options);
  return Object<Buffer>::wrap(std::move(buffer));
}

void record_use(const Held<Arena>& arena, const void* data, void* stream) {
  run([&] { return vmm_record_use(arena->get(), data, stream); });
}

Ref find_buffer(const Held<Arena>& arena, const void* pointer) {
  auto info = sized<vmm_buffer_info>();
  run([&] { return vmm_find(arena->get(), pointer, &info); });
  if (info.data == nullptr) return {};
  return dictionary_of({{"data", info.data}, {"size", info.size}, {"tag", info.tag}});
}

bool is_writable(const Held<Arena>& arena, const void* pointer) {
  return ask<bool>(vmm_is_writable, arena->get(), pointer);
}

void* buffer_data(const Held<Buffer>& buffer) { return vmm_buffer_data(buffer->live()->get()); }

void move_buffer(const Held<Arena>& arena, const Held<Buffer>& buffer, std::string tag) {
  const auto handle = buffer->live();
  refuse_if_threads_were_stopped();
  const vmm_status status = without_gil(
      [&] { return vmm_move_buffer(arena->get(), vmm_buffer_data(handle->get()), tag.c_str()); });
  if (status == VMM_OK) buffer->tag = std::move(tag);
  check(status);
}

void free_buffer(const Held<Buffer>& buffer, std::optional<void*> stream) {
  std::shared_ptr<BufferHandle> handle = std::move(buffer->handle);
  if (!stream || handle.use_count() != 1) return;
  const vmm_status status = without_gil(
      [&] { return vmm_buffer_destroy_async(buffer->arena->get(), handle->get(), *stream); });
  if (status == VMM_OK) {
    [[maybe_unused]] const vmm_buffer* destroyed = handle->release();
  } else {
    buffer->handle = std::move(handle);
  }
  check(status);
}

/// Calls `copy(arena, address)` while the bytes at `offset` cannot be freed.
template <class Copy>
void access(const Buffer& buffer, std::size_t offset, std::size_t size, Copy copy) {
  if (offset > buffer.size || size > buffer.size - offset) {
    refuse(VMM_INVALID_ARGUMENT, std::to_string(size) + " bytes at " + std::to_string(offset) +
                                     " are not within " + std::to_string(buffer.size) + " bytes");
  }
  const auto handle = buffer.live();
  std::byte* address = static_cast<std::byte*>(vmm_buffer_data(handle->get())) + offset;
  // The name is copied, since another thread can move the buffer meanwhile.
  if (size != 0) wait_for_transfers(*buffer.arena, std::string{buffer.tag}, address);
  run([&] { return copy(buffer.arena->get(), address); });
}

void write_buffer(const Held<Buffer>& buffer, std::size_t offset, const Ref& source) {
  const auto from = readable(source);
  access(*buffer, offset, from.size, [&](const vmm_arena* arena, void* to) {
    return vmm_copy(arena, to, from.data, from.size);
  });
}

void read_buffer(const Held<Buffer>& buffer, std::size_t offset, const Ref& target) {
  const auto to = writable(target);
  access(*buffer, offset, to.size, [&](const vmm_arena* arena, void* from) {
    return vmm_copy(arena, to.data, from, to.size);
  });
}

void fill_buffer(const Held<Buffer>& buffer, std::uint8_t value) {
  access(*buffer, 0, buffer->size, [&](const vmm_arena* arena, void* to) {
    return vmm_fill(arena, to, value, buffer->size);
  });
}

Ref to_dlpack(const Held<Buffer>& buffer, bool versioned) {
  const auto handle = buffer->live();
  const vmm_arena* arena = buffer->arena->get();
  const std::string name = buffer->tag;
  const char* tag = name.c_str();
  if (ask<bool>(vmm_is_paused, arena, tag)) {
    refuse(VMM_INVALID_STATE, "tag \"" + name + "\" is paused");
  }
  const bool frozen = ask<bool>(vmm_is_frozen, arena, tag);
  if (frozen && !versioned) {
    PyErr_Format(PyExc_BufferError,
                 "tag \"%s\" is frozen, and DLPack before 1.0 cannot mark an array as read-only",
                 tag);
    throw PythonError{};
  }
  // The capsule comes first, so that nothing can fail once the tensor exists. Until it is named,
  // its destructor leaves it alone.
  Ref capsule = checked(PyCapsule_New(handle.get(), nullptr,
                                      [](PyObject* self) { vmm_dlpack_capsule_destructor(self); }));
  void* tensor = nullptr;
  const vmm_status status = vmm_buffer_to_dlpack(handle->get(), versioned ? 1 : 0, &tensor);
  if (status != VMM_OK) throw_exception(last_error());
  if (frozen) static_cast<TensorHeader*>(tensor)->flags |= TensorHeader::read_only;
  PyCapsule_SetPointer(capsule.get(), tensor);
  PyCapsule_SetName(capsule.get(), versioned ? "dltensor_versioned" : "dltensor");
  return capsule;
}

}  // namespace

void define_buffer(PyObject* module) {
  Object<Buffer>::define(
      module, "vmm._native.Buffer",
      {bind<buffer_data>("data"), bind<free_buffer>("free"), bind<write_buffer>("write"),
       bind<read_buffer>("read"), bind<fill_buffer>("fill"), bind<to_dlpack>("to_dlpack")});
  add_functions(module, {bind<allocate>("allocate"), bind<allocate_with>("allocate_with"),
                         bind<record_use>("record_use"), bind<find_buffer>("find"),
                         bind<is_writable>("is_writable"), bind<move_buffer>("move_buffer")});
}

}  // namespace vmm::python
