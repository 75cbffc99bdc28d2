#include "shared_libraries/plugin.hpp"

#include <cstring>
#include <thread>

namespace vmm::test {
namespace {

void queue_plugin_fill(const std::atomic<bool>& go, void* data, std::size_t size) {
  Host::launch(nullptr, [&go, data, size] {
    while (!go) std::this_thread::yield();
    std::memset(data, 1, size);
  });
}

bool plugin_can_fill(const Device<Host>& device, void* data) {
  try {
    device.fill(data, std::byte{1}, 1);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const Plugin vmm_test_plugin{
    queue_plugin_fill, plugin_can_fill, default_stream_of_host};

}  // namespace vmm::test
