// Aligning a buffer, moving it to another tag, and pausing one that is shared.

#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <string>
#include <vector>

#include "suite/arena_rig.hpp"
#include "support/child.hpp"
#include "support/temporary_file.hpp"
#include "vmm/imported_buffer.hpp"

namespace vmm::test {
namespace {

TEST_CASE("a buffer has the alignment that was asked for, and small ones still share pages") {
  RealRig rig;
  std::vector<Buffer> buffers;
  for (std::size_t alignment = 1; alignment <= rig.page; alignment *= 2) {
    for (const std::size_t size : {std::size_t{1}, std::size_t{5000}}) {
      buffers.push_back(rig.arena.allocate_aligned(size, alignment));
      CHECK(detail::address_of(buffers.back().data()) % alignment == 0);
      upload(rig.gpu, buffers.back(), buffers.size());
    }
    if (alignment == 64_KiB) CHECK(rig.arena.stats().resident_bytes == rig.page);
  }
  const Buffer large = rig.arena.allocate_aligned(rig.page, rig.page, "large");
  CHECK(detail::address_of(large.data()) % rig.page == 0);
  CHECK(rig.arena.stats("large").resident_bytes == rig.page);

  rig.arena.pause();
  rig.arena.resume();
  for (std::size_t i = 0; i < buffers.size(); ++i) CHECK(holds(rig.gpu, buffers[i], i + 1));
  buffers.clear();
  CHECK(rig.arena.stats(default_tag) == Stats{});
  for (const std::size_t wrong : {std::size_t{0}, std::size_t{3}, 2 * rig.page}) {
    CHECK_REFUSED(rig.arena.allocate_aligned(1, wrong), Cause::invalid_argument, "power of two");
  }
}

TEST_CASE("a buffer moves to another tag with its contents, marks and file, under a full quota") {
  Quota quota{unlimited};
  RealRig rig{{.quota = quota}};
  rig.arena.configure("from", {.retain = true});
  rig.arena.configure("to", {.contents = Contents::zero});
  Bytes bytes = pattern(3 * rig.page, 1);
  Buffer buffer = rig.filled(bytes, "from");
  const TemporaryFile file{bytes};
  rig.arena.load(buffer.data(), rig.page, {.path = file.path(), .immutable = true});
  rig.arena.mark(buffer.data(), 2 * rig.page, Mark::keep);
  const Stats before = rig.arena.stats("from");
  rig.arena.pause();
  rig.arena.resume();
  quota.set_limit(quota.used());

  rig.arena.move_buffer(buffer.data(), "to");
  CHECK(rig.arena.stats("from") == Stats{});
  CHECK(rig.arena.stats("to") == before);
  CHECK(rig.arena.find(buffer.data()).value_or(BufferInfo{}).tag == "to");
  rig.arena.remove_tag("from");
  CHECK(rig.arena.tags() == std::vector<std::string>{"to"});
  CHECK(rig.has(buffer, bytes));

  CHECK(rig.arena.pause("to").saved_bytes == rig.page);
  CHECK(quota.used() == 0);
  rig.arena.resume();
  std::fill_n(bytes.data() + 2 * rig.page, rig.page, std::byte{0});
  CHECK(rig.has(buffer, bytes));
  buffer = {};
  CHECK(rig.arena.stats() == Stats{});
}

TEST_CASE("a buffer that cannot move stays where it is") {
  RealRig rig;
  auto& arena = rig.arena;
  const Buffer large = rig.filled(2 * rig.page, "from", 1);
  const Buffer tiny = arena.allocate(1, "from");
  const GrowableBuffer growable = arena.allocate_growable(rig.page, "from");
  const Buffer in_paused = arena.allocate(rig.page, "paused");
  arena.pause("paused");
  arena.set_limit("limited", rig.page);
  arena.set_properties("shared", {.shareable = true});
  const Stats before = arena.stats("from");

  CHECK_REFUSED(arena.move_buffer(tiny.data(), "to"), Cause::invalid_argument, "pages of its own");
  CHECK_REFUSED(arena.move_buffer(growable.data(), "to"), Cause::invalid_argument, "growable");
  CHECK_REFUSED(arena.move_buffer(byte_at(large.data(), 1), "to"), Cause::invalid_argument,
                "inside");
  CHECK_REFUSED(arena.move_buffer(large.data(), "paused"), Cause::invalid_state, "is paused");
  CHECK_REFUSED(arena.move_buffer(in_paused.data(), "to"), Cause::invalid_state, "is paused");
  CHECK_REFUSED(arena.move_buffer(large.data(), "shared"), Cause::invalid_state, "properties");
  CHECK_OUT_OF(arena.move_buffer(large.data(), "limited"), Resource::quota, "the limit on");
  arena.move_buffer(large.data(), "from");
  CHECK(arena.stats("from") == before);
  CHECK(arena.stats("limited") == Stats{});
  arena.pause();
  arena.resume();
  CHECK(holds(rig.gpu, large, 1));
}

TEST_CASE("update changes one option and keeps the rest") {
  RealRig rig;
  int hooks = 0;
  rig.arena.configure("a", {.retain = true, .before_unmap = [&] { ++hooks; }});
  rig.arena.update("a", [](TagOptions& options) { options.pack = true; });
  const auto to_no_directory = [](TagOptions& options) {
    options.storage = Storage::disk;
    options.directory = "/no/such/directory";
  };
  CHECK_THROWS_AS(rig.arena.update("a", to_no_directory), Error);
  CHECK_REFUSED(rig.arena.update("a", {}), Cause::invalid_argument);

  const TagOptions options = rig.arena.options("a");
  CHECK((options.retain && options.pack && options.storage == Storage::host));
  const Buffer buffer = rig.arena.allocate(1, "a");
  rig.arena.pause();
  CHECK(hooks == 1);
}

TEST_CASE("child: import and map again", "[.child]") {
  const int parent = parent_socket();
  const auto gpu = open_device();
  ImportedBuffer imported{gpu, ExportedBuffer::receive(parent)};
  const void* address = imported.data();
  upload(gpu, imported, 2);
  send_number(parent, 0);
  receive_number(parent);
  imported.unmap();
  send_number(parent, 0);
  imported.remap(ExportedBuffer::receive(parent));
  send_number(parent, imported.data() == address && holds(gpu, imported, 2) ? 1 : 0);
  receive_number(parent);
}

TEST_CASE("a shared tag pauses once its importer has let go, who later maps the old addresses") {
  RealRig rig;
  rig.arena.set_properties("shared", {.shareable = true});
  const Buffer buffer = rig.filled(rig.page + 5, "shared", 1);
  Child importer{"child: import and map again"};
  rig.arena.export_buffer(buffer.data()).send(importer.socket());
  receive_number(importer.socket());
  CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "is exported");

  send_number(importer.socket(), 0);
  receive_number(importer.socket());
  CHECK(rig.arena.pause().released_bytes == 2 * rig.page);
  rig.arena.resume();
  rig.arena.export_buffer(buffer.data()).send(importer.socket());
  CHECK(receive_number(importer.socket()) == 1);
  CHECK_REFUSED(rig.arena.pause(), Cause::invalid_state, "is exported");
}

TEST_CASE("an import maps again only when it is unmapped, and only an export of its size") {
  RealRig rig;
  rig.arena.set_properties("shared", {.shareable = true});
  const Buffer buffer = rig.filled(100, "shared", 1);
  const Buffer other = rig.filled(200, "shared", 2);
  const ExportedBuffer exported = rig.arena.export_buffer(buffer.data());
  ImportedBuffer imported{rig.gpu, exported};
  CHECK_REFUSED(imported.remap(exported), Cause::invalid_state, "still mapped");
  imported.unmap();
  imported.unmap();
  CHECK_REFUSED(imported.remap(rig.arena.export_buffer(other.data())), Cause::invalid_argument,
                "does not fit");
  CHECK_FALSE(imported.is_mapped());
  imported.remap(exported);
  CHECK(holds(rig.gpu, imported, 1));
}

}  // namespace
}  // namespace vmm::test
