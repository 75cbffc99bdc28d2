// Ways to copy less: weights that their own file backs, a partial pause, and saving ahead.

#include <cstddef>
#include <filesystem>
#include <fstream>
#include <string>

#include <vmm/backend/host.hpp>
#include <vmm/vmm.hpp>

using namespace vmm::literals;

int main() {
  constexpr std::size_t offset = 123;  // The size of the file's header.
  const std::string path = "fewer_bytes.model";
  std::ofstream{path} << std::string(offset, 'h') << std::string(8_MiB, 'w');

  vmm::Device<vmm::Host> gpu{0};
  vmm::PausableArena arena{gpu};

  arena.configure("chat", {.contents = vmm::Contents::frozen});
  vmm::Buffer weights = arena.allocate(8_MiB, "chat");
  arena.load(weights.data(), weights.size(), vmm::FileRange{path, offset});
  const vmm::Report from_file = arena.pause("chat");  // Copies nothing.
  std::filesystem::remove(path);

  vmm::Stream stream{gpu};
  const auto* last_layer = static_cast<const std::byte*>(weights.data()) + 6_MiB;
  vmm::Transfer waking = arena.resume_async_with("chat", {.order = {{last_layer, 2_MiB}}});
  waking.block(stream, last_layer, 2_MiB);
  char seen = 0;
  stream.copy(&seen, last_layer, 1);
  stream.synchronize();
  waking.wait();

  vmm::Buffer first = arena.allocate(2_MiB, "policy");
  vmm::Buffer second = arena.allocate(2_MiB, "policy");
  arena.save_ahead("policy");  // Kernels can go on writing meanwhile.
  const vmm::Report partial = arena.release("policy", 2_MiB);
  arena.move_backups("policy", vmm::Storage::disk);
  arena.resume();

  // Where the file cannot be protected from writers, as on overlayfs, the pause has saved it all.
  const bool is_file_kept = from_file.saved_bytes == 0 || from_file.saved_bytes == 8_MiB;
  return seen == 'w' && is_file_kept && partial.saved_bytes == 0 && partial.released_bytes == 2_MiB
             ? 0
             : 1;
}
