#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <optional>
#include <utility>

#include "support/bytes.hpp"
#include "support/child.hpp"
#include "support/device.hpp"
#include "support/errors.hpp"
#include "vmm/imported_buffer.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test {
namespace {

constexpr std::size_t shared_size = 3_MiB + 5;

VmmAllocator<DefaultBackend> sharing_allocator(const Device<DefaultBackend>& gpu) {
  VmmAllocator allocator{gpu};
  allocator.set_properties("shared", {.shareable = true});
  return allocator;
}

TEST_CASE("child: export and wait", "[.child]") {
  const int parent = parent_socket();
  const auto gpu = open_device();
  auto allocator = sharing_allocator(gpu);
  const Buffer buffer = allocator.allocate(shared_size, "shared");
  upload(gpu, buffer, 1);
  allocator.export_buffer(buffer.data()).send(parent);
  const std::uint64_t seed = receive_number(parent);
  send_number(parent, holds(gpu, buffer, seed) ? 1 : 0);
  receive_number(parent);
}

TEST_CASE("two processes share a buffer and the importer outlives a killed exporter") {
  const auto gpu = open_device();
  Child exporter{"child: export and wait"};
  std::optional exported = ExportedBuffer::receive(exporter.socket());
  const ImportedBuffer imported{gpu, *exported};
  exported.reset();
  CHECK(imported.size() == shared_size);
  CHECK(holds(gpu, imported, 1));

  upload(gpu, imported, 2);
  send_number(exporter.socket(), 2);
  CHECK(receive_number(exporter.socket()) == 1);

  exporter.kill();
  CHECK(holds(gpu, imported, 2));
  upload(gpu, imported, 3);
  CHECK(holds(gpu, imported, 3));
}

TEST_CASE("a read-only import sees the exporter's writes and cannot write") {
  const auto gpu = open_device();
  auto allocator = sharing_allocator(gpu);
  const Buffer buffer = allocator.allocate(1000, "shared");
  const ImportedBuffer imported{gpu, allocator.export_buffer(buffer.data()), Access::read};
  upload(gpu, buffer, 1);
  CHECK_THROWS_AS(gpu.fill(imported.data(), std::byte{0}, 1000), Error);
  CHECK(holds(gpu, imported, 1));
}

TEST_CASE("an export shows no other buffer and its memory is never reused") {
  const auto gpu = open_device();
  const std::size_t page = gpu.granularity();
  auto allocator = sharing_allocator(gpu);
  const Stream stream{gpu};
  Buffer buffer = allocator.allocate(1000, "shared");
  const Buffer neighbour = allocator.allocate(1000, "shared");
  upload(gpu, neighbour, 1);
  const ImportedBuffer imported{gpu, allocator.export_buffer(buffer.data())};

  allocator.deallocate_async(std::move(buffer), stream);
  const Buffer next = allocator.allocate_async(page, stream, "shared");
  upload(gpu, next, 2);
  stream.synchronize();
  CHECK(allocator.trim() == page);
  CHECK(is_filled(gpu, imported.data(), page, std::byte{0}));
}

TEST_CASE("only a fixed buffer of a shareable tag can be exported") {
  const auto gpu = open_device();
  auto allocator = sharing_allocator(gpu);
  const Buffer plain = allocator.allocate(1000, "plain");
  const GrowableBuffer growable = allocator.allocate_growable(1, "shared");
  CHECK_REFUSED(allocator.export_buffer(plain.data()), Cause::invalid_state, "not shareable");
  CHECK_REFUSED(allocator.export_buffer(growable.data()), Cause::invalid_state, "growable");
  CHECK_REFUSED(allocator.export_buffer(nullptr), Cause::invalid_argument, "not a live buffer");
  CHECK_REFUSED(allocator.set_properties("plain", {.shareable = true}), Cause::invalid_state,
                "has memory already");
}

}  // namespace
}  // namespace vmm::test
