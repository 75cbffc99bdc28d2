#include <catch2/catch_test_macros.hpp>
#include <memory>
#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

namespace {

/// A user's backend, whose events are not plain pointers.
struct OwnBackend : vmm::Host {
  using Event = std::shared_ptr<Host::Event>;

  static Event create_event(Context c) {
    return std::make_shared<Host::Event>(Host::create_event(c));
  }
  static void destroy_event(Context c, const Event& event) { Host::destroy_event(c, *event); }
  static void record(Context c, const Event& event, Stream s) { Host::record(c, *event, s); }
  static bool is_complete(Context c, const Event& event) { return Host::is_complete(c, *event); }
  static void synchronize_event(Context c, const Event& e) { Host::synchronize_event(c, *e); }
  static void wait(Context c, Stream s, const Event& event) { Host::wait(c, s, *event); }
};

}  // namespace

TEST_CASE("an arena works on a backend of the user's own") {
  const vmm::Device<OwnBackend> gpu{0};
  vmm::PausableArena arena{gpu};
  const vmm::Buffer buffer = arena.allocate(sizeof(int));
  int value = 7;
  gpu.copy(buffer.data(), &value, sizeof value);
  arena.deallocate_async(arena.allocate_async(1, nullptr), nullptr);

  arena.pause();
  arena.resume();

  value = 0;
  gpu.copy(&value, buffer.data(), sizeof value);
  CHECK(value == 7);
}
