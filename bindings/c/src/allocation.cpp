// Allocating and freeing, by address and by handle.

#include "handles.hpp"

using namespace vmm::c;

namespace {

vmm::AllocateOptions allocate_options_of(const vmm_allocate_options* options) {
  const vmm_allocate_options given = read_struct(options);
  return {.offloaded_bytes = given.offloaded_bytes, .chunk_size = given.chunk_size};
}

template <class Allocate>
vmm_status make_buffer(vmm_arena* arena, vmm_buffer** buffer, Allocate allocate) {
  return ask(arena, buffer, [&](auto& a) {
    return new vmm_buffer{std::make_shared<vmm::Buffer>(allocate(a)), a.device().backend_name(),
                          a.device().ordinal()};
  });
}

}  // namespace

vmm_status vmm_allocate(vmm_arena* arena, size_t size, const char* tag, void** data) {
  return ask(arena, data, [&](auto& a) { return a.allocate(size, tag_of(tag)).release(); });
}

vmm_status vmm_allocate_aligned(vmm_arena* arena, size_t size, size_t alignment, const char* tag,
                                void** data) {
  return ask(arena, data,
             [&](auto& a) { return a.allocate_aligned(size, alignment, tag_of(tag)).release(); });
}

vmm_status vmm_allocate_async(vmm_arena* arena, size_t size, void* stream, const char* tag,
                              void** data) {
  return ask(arena, data, [&](auto& a) {
    return a.allocate_async(size, stream_for(*arena, stream), tag_of(tag)).release();
  });
}

vmm_status vmm_allocate_with(vmm_arena* arena, size_t size, const char* tag,
                             const vmm_allocate_options* options, void** data) {
  return ask(arena, data, [&](auto& a) {
    return a.allocate_with(size, tag_of(tag), allocate_options_of(options)).release();
  });
}

vmm_status vmm_deallocate(vmm_arena* arena, void* data) {
  return run(arena, [&](auto& a) { a.deallocate(data); });
}

void vmm_deallocate_quietly(vmm_arena* arena, void* data) {
  run(arena, [&](auto& a) { a.deallocate_quietly(data); });
}

vmm_status vmm_deallocate_async(vmm_arena* arena, void* data, void* stream) {
  return run(arena, [&](auto& a) { a.deallocate_async(data, stream_for(*arena, stream)); });
}

vmm_status vmm_record_use(vmm_arena* arena, const void* data, void* stream) {
  return run(arena, [&](auto& a) { a.record_use(data, stream_for(*arena, stream)); });
}

vmm_status vmm_release_held(vmm_arena* arena, vmm_tags tags) {
  return run(arena, [&](auto& a) { a.release_held(tags_of(tags)); });
}

vmm_status vmm_trim(vmm_arena* arena, size_t keep, size_t* released) {
  return run(arena, [&](auto& a) {
    const std::size_t bytes = a.trim(keep);
    if (released != nullptr) *released = bytes;
  });
}

vmm_status vmm_find(const vmm_arena* arena, const void* pointer, vmm_buffer_info* info) {
  return produce_struct(info, [&] {
    const auto found = with(arena, [&](auto& a) { return a.find(pointer); });
    return found ? vmm_buffer_info{0, found->data, found->size, intern(found->tag)}
                 : vmm_buffer_info{};
  });
}

vmm_status vmm_buffer_create(vmm_arena* arena, size_t size, const char* tag, vmm_buffer** buffer) {
  return make_buffer(arena, buffer, [&](auto& a) { return a.allocate(size, tag_of(tag)); });
}

vmm_status vmm_buffer_create_aligned(vmm_arena* arena, size_t size, size_t alignment,
                                     const char* tag, vmm_buffer** buffer) {
  return make_buffer(arena, buffer,
                     [&](auto& a) { return a.allocate_aligned(size, alignment, tag_of(tag)); });
}

vmm_status vmm_buffer_create_async(vmm_arena* arena, size_t size, void* stream, const char* tag,
                                   vmm_buffer** buffer) {
  return make_buffer(arena, buffer, [&](auto& a) {
    return a.allocate_async(size, stream_for(*arena, stream), tag_of(tag));
  });
}

vmm_status vmm_buffer_create_with(vmm_arena* arena, size_t size, const char* tag,
                                  const vmm_allocate_options* options, vmm_buffer** buffer) {
  return make_buffer(arena, buffer, [&](auto& a) {
    return a.allocate_with(size, tag_of(tag), allocate_options_of(options));
  });
}

void* vmm_buffer_data(const vmm_buffer* buffer) {
  return buffer != nullptr ? buffer->memory->data() : nullptr;
}

void vmm_buffer_destroy(vmm_buffer* buffer) { delete buffer; }

vmm_status vmm_buffer_destroy_async(vmm_arena* arena, vmm_buffer* buffer, void* stream) {
  return run(arena, [&](auto& a) {
    if (buffer != nullptr && buffer->memory.use_count() == 1) {
      a.deallocate_async(std::move(*buffer->memory), stream_for(*arena, stream));
    }
    delete buffer;
  });
}
