#pragma once

#include <filesystem>
#include <iostream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/group_ledger.hpp"
#include "common/registry.hpp"

namespace vmm::run {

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
