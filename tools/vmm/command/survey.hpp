#pragma once

#include <sys/socket.h>

#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/channel.hpp"
#include "common/group_ledger.hpp"
#include "common/registry.hpp"

namespace vmm::run {

/// Its id among the processes that this one sees. Empty if it is in a container that is not this
/// one's or inside this one's.
inline std::optional<int> visible_pid(const Process& process) {
  if (process.shares_process_ids()) return process.status->pid;
  const std::optional<Channel> channel = Channel::connect(process.id);
  ucred peer{};  // The kernel translates the id, or leaves 0.
  socklen_t size = sizeof peer;
  if (channel) ::getsockopt(channel->socket(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid != 0 ? std::optional{peer.pid} : std::nullopt;
}

/// The processes that a command can reach. It names any that it cannot, and tidies the registry.
inline std::vector<Process> survey_processes() {
  // If it has just been removed, running programs are about to make their entries again.
  if (!std::filesystem::exists(registry_path())) {
    std::this_thread::sleep_for(2 * publishing_interval);
  }
  GroupLedger::remove_unused();
  Listing listing = list_processes();
  if (const std::string others = listing.describe_other_formats(); !others.empty()) {
    std::cerr << "vmm: " << others << '\n';
  }
  return std::move(listing.processes);
}

}  // namespace vmm::run
