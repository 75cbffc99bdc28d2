// Buffers whose pages come and go.

#include "handles.hpp"

using namespace vmm::c;

namespace {

static_assert(static_cast<int>(vmm::Wait::none) == VMM_WAIT_NONE);

vmm::Wait wait_of(const vmm_wait& wait) { return enum_of(wait, vmm::Wait::none, "wait"); }

}  // namespace

vmm_status vmm_growable_create(vmm_arena* arena, size_t capacity, size_t page_size, const char* tag,
                               vmm_growable** buffer) {
  return ask(arena, buffer, [&](auto& a) {
    return new vmm_growable{a.allocate_growable(capacity, tag_of(tag), {page_size})};
  });
}

void vmm_growable_destroy(vmm_growable* buffer) { delete buffer; }

vmm_status vmm_growable_describe(const vmm_growable* buffer, vmm_growable_info* info) {
  return produce_struct(info, [&] {
    return with(buffer, [](auto& b) {
      return vmm_growable_info{
          0, b.data(), b.size(), b.capacity(), b.page_size(), b.committed_bytes()};
    });
  });
}

vmm_status vmm_growable_is_committed(const vmm_growable* buffer, size_t offset, size_t size,
                                     bool* committed) {
  return ask(buffer, committed, [&](auto& b) { return b.is_committed(offset, size); });
}

vmm_status vmm_growable_resize(vmm_growable* buffer, size_t size, vmm_wait wait) {
  return run(buffer, [&](auto& b) { b.resize(size, wait_of(wait)); });
}

vmm_status vmm_growable_commit_ahead(vmm_growable* buffer, size_t size) {
  return run(buffer, [&](auto& b) { b.commit_ahead(size); });
}

vmm_status vmm_growable_commit(vmm_growable* buffer, size_t offset, size_t size) {
  return run(buffer, [&](auto& b) { b.commit(offset, size); });
}

vmm_status vmm_growable_commit_offloaded(vmm_growable* buffer, size_t offset, size_t size) {
  return run(buffer, [&](auto& b) { b.commit_offloaded(offset, size); });
}

vmm_status vmm_growable_decommit(vmm_growable* buffer, size_t offset, size_t size, vmm_wait wait) {
  return run(buffer, [&](auto& b) { b.decommit(offset, size, wait_of(wait)); });
}

vmm_status vmm_growable_alias(vmm_growable* buffer, size_t offset, const vmm_growable* source,
                              size_t source_offset, size_t size, vmm_wait wait) {
  return run(buffer, [&](auto& b) {
    b.alias(offset, required(source, "the source").object, source_offset, size, wait_of(wait));
  });
}
