// Buffers that two processes have.

#include "handles.hpp"

using namespace vmm::c;

vmm_status vmm_export_buffer(vmm_arena* arena, const void* data, int socket) {
  return run(arena, [&](auto& a) { a.export_buffer(data).send(socket); });
}

vmm_status vmm_import_buffer(const vmm_arena* arena, int socket, vmm_access access,
                             vmm_import** imported) {
  return ask(arena, imported, [&](auto& a) {
    const vmm::Access rights = enum_of(access, vmm::Access::read_write, "access");
    return new vmm_import{
        vmm::ImportedBuffer{a.device(), vmm::ExportedBuffer::receive(socket), rights}};
  });
}

void* vmm_import_data(const vmm_import* imported) {
  return imported != nullptr ? imported->object.data() : nullptr;
}

size_t vmm_import_size(const vmm_import* imported) {
  return imported != nullptr ? imported->object.size() : 0;
}

bool vmm_import_is_mapped(const vmm_import* imported) {
  return imported != nullptr && imported->object.is_mapped();
}

vmm_status vmm_import_unmap(vmm_import* imported) {
  return run(imported, [](auto& i) { i.unmap(); });
}

vmm_status vmm_import_remap(vmm_import* imported, int socket) {
  return run(imported, [&](auto& i) {
    // Checked first, so that the message stays on the socket.
    if (i.is_mapped()) throw Refusal{VMM_INVALID_STATE, "remap: the import is still mapped"};
    i.remap(vmm::ExportedBuffer::receive(socket));
  });
}

void vmm_import_destroy(vmm_import* imported) { delete imported; }
