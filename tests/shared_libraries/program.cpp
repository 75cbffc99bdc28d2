// Several shared libraries on one `Host` device.

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cstddef>
#include <filesystem>
#include <future>
#include <latch>
#include <stdexcept>
#include <string>
#include <vector>

#include "shared_libraries/plugin.hpp"
#include "support/child.hpp"
#include "support/errors.hpp"
#include "vmm/vmm.hpp"

namespace vmm::test {
namespace {

/// A plugin from the folder of this program.
class LoadedPlugin {
 public:
  explicit LoadedPlugin(const std::string& name) {
    const auto path =
        std::filesystem::read_symlink("/proc/self/exe").replace_filename(name + ".so");
    library_ = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library_ == nullptr) throw std::runtime_error{"cannot load " + path.string()};
  }
  LoadedPlugin(const LoadedPlugin&) = delete;
  LoadedPlugin& operator=(const LoadedPlugin&) = delete;
  ~LoadedPlugin() { ::dlclose(library_); }

  const Plugin* operator->() const {
    return static_cast<const Plugin*>(::dlsym(library_, "vmm_test_plugin"));
  }

 private:
  void* library_;
};

TEST_CASE("a pause waits for the work that a plugin has queued on Host") {
  const LoadedPlugin plugin{GENERATE("hidden", "scripted")};
  const Device<Host> gpu;
  PausableArena arena{gpu};
  std::atomic<bool> go{false};
  arena.configure("weights", {.before_unmap = [&] { go = true; }});
  const Buffer weights = arena.allocate(8_MiB, "weights");

  plugin->queue_fill(go, weights.data(), weights.size());
  Event queued{gpu};
  queued.record(nullptr);
  CHECK_FALSE(queued.is_complete());
  arena.pause();
  CHECK_FALSE(plugin->can_fill(gpu, weights.data()));
  arena.resume();

  std::vector<std::byte> seen(weights.size());
  gpu.copy(seen.data(), weights.data(), seen.size());
  CHECK(std::ranges::all_of(seen, [](std::byte byte) { return byte == std::byte{1}; }));
}

TEST_CASE("child: open Host from three libraries at once", "[.child]") {
  parent_socket();
  const LoadedPlugin hidden{"hidden"};
  const LoadedPlugin scripted{"scripted"};
  std::latch start{3};
  const auto ask = [&](const void* (*default_stream)()) {
    return std::async(std::launch::async, [&start, default_stream] {
      start.arrive_and_wait();
      return default_stream();
    });
  };
  auto first = ask(hidden->default_stream);
  auto second = ask(scripted->default_stream);
  const void* own = ask(default_stream_of_host).get();
  CHECK(first.get() == own);
  CHECK(second.get() == own);
}

TEST_CASE("libraries that race to open Host get the same device") {
  for (int round = 0; round < 10; ++round) {
    CHECK_BLANK(Child{"child: open Host from three libraries at once"}.finish());
  }
}

TEST_CASE("child: close the plugin that opened Host", "[.child]") {
  parent_socket();
  std::atomic<bool> go{false};
  std::byte byte{0};
  LoadedPlugin{"scripted"} -> queue_fill(go, &byte, 1);
  go = true;
  const Device<Host> gpu;
  gpu.synchronize();
  CHECK(byte == std::byte{1});
  gpu.fill(&byte, std::byte{2}, 1);
  CHECK(byte == std::byte{2});
}

TEST_CASE("Host outlives the closing of the plugin that opened it") {
  CHECK_BLANK(Child{"child: close the plugin that opened Host"}.finish());
}

TEST_CASE("child: load a plugin after a fork", "[.child]") {
  parent_socket();
  const Device<Host> inherited;
  std::byte byte{0};
  CHECK(run_forked([&] { return LoadedPlugin{"hidden"} -> can_fill(inherited, &byte); }) == 0);
  CHECK(run_forked([&] {
          const Device<Host> own;
          const LoadedPlugin plugin{"hidden"};
          return plugin->can_fill(own, &byte) &&
                 plugin->default_stream() == default_stream_of_host();
        }) == 1);
}

TEST_CASE("a plugin that a forked child loads can use the child's device and not the parent's") {
  CHECK_BLANK(Child{"child: load a plugin after a fork"}.finish());
}

}  // namespace
}  // namespace vmm::test
