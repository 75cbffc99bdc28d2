#pragma once

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

/// Runs `dd` with blocks of 64 MiB, as the measure of a disk's speed.
inline void run_dd(std::vector<std::string> words) {
  words.insert(words.begin(), {"dd", "bs=64M", "status=none"});
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](auto& w) { return w.data(); });
  pid_t child = 0;
  int status = 0;
  if (posix_spawnp(&child, "dd", nullptr, nullptr, arguments.data(), environ) != 0 ||
      waitpid(child, &status, 0) != child || status != 0) {
    throw std::runtime_error("dd failed");
  }
}

}  // namespace bench
