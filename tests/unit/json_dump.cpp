#include <catch2/catch_test_macros.hpp>
#include <string>
#include <string_view>

#include "small.hpp"
#include "vmm/stream.hpp"
#include "vmm/vmm_allocator.hpp"

namespace vmm::test::small {
namespace {

TEST_CASE("the dump gives each tag with its counters and regions and the states of their bytes") {
  const Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{}};
  CHECK(allocator.to_json() == R"({"backend":"host","device":0,"tags":[]})");

  const Stream stream{allocator.device()};
  const Buffer first = allocator.allocate(256, "t");
  const Buffer second = allocator.allocate(200, "t");
  allocator.deallocate_async(allocator.allocate(1024, "t"), stream);
  CHECK(allocator.to_json() ==
        R"({"backend":"host","device":0,"tags":[{"name":"t","state":"resident","stats":{)"
        R"("live_buffers":2,"live_bytes":456,"resident_bytes":65536,"paused_bytes":0,)"
        R"("cached_bytes":65024,"pending_bytes":1024,"held_bytes":0,"reserved_bytes":33554432,)"
        R"("backup_bytes":0,"disk_bytes":0,"offloaded_bytes":0},"regions":[{"address":")" +
            detail::format_address(first.data()) +
            R"(","size":33554432,"chunk_size":65536,"kind":"heap","runs":[)"
            R"({"offset":0,"size":512,"state":"live"},)"
            R"({"offset":512,"size":1024,"state":"pending"},)"
            R"({"offset":1536,"size":64000,"state":"cached"}],"offloaded":[]}]}]})");
}

TEST_CASE("the dump shows only the committed pages of a growable buffer, and which are offloaded") {
  const Faults faults{small_machine};
  VmmAllocator allocator{Device<Fake>{}};
  GrowableBuffer kv = allocator.allocate_growable(8 * page);
  kv.commit(page, page);
  kv.commit_offloaded(2 * page, page);
  CHECK(allocator.to_json().ends_with(
      R"("kind":"growable","runs":[{"offset":65536,"size":131072,"state":"live"}],)"
      R"("offloaded":[{"offset":131072,"size":65536}]}]}]})"));
}

TEST_CASE("any tag text stays valid JSON") {
  using namespace std::string_view_literals;
  const Faults faults{small_machine};
  const auto dumped = [](std::string_view tag) {
    VmmAllocator allocator{Device<Fake>{}};
    allocator.set_limit(tag, 0);
    const std::string json = allocator.to_json();
    const std::size_t begin = json.find(R"("name":")") + 8;
    return json.substr(begin, json.rfind(R"(","state")") - begin);
  };
  CHECK(dumped("").empty());
  CHECK(dumped(R"("},{"\)") == R"(\"},{\"\\)");
  CHECK(dumped("a\0\n\x1f"sv) == R"(a\u0000\u000a\u001f)");
  CHECK(dumped("é€\xf0\x9f\x98\x80") == "é€\xf0\x9f\x98\x80");
  CHECK(dumped("\xff\x80") == R"(\ufffd\ufffd)");
  CHECK(dumped("\xe2\x82\"") == R"(\ufffd\ufffd\")");                  // Cut short.
  CHECK(dumped("\xc0\xaf") == R"(\ufffd\ufffd)");                      // Overlong.
  CHECK(dumped("\xed\xa0\x80") == R"(\ufffd\ufffd\ufffd)");            // A surrogate.
  CHECK(dumped("\xf4\x90\x80\x80") == R"(\ufffd\ufffd\ufffd\ufffd)");  // Past U+10FFFF.
}

}  // namespace
}  // namespace vmm::test::small
