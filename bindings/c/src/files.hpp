#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "boundary.hpp"
#include "vmm/file_range.hpp"

namespace vmm::c {

/// At offset zero. The last copy of it calls `release`.
inline FileRange file_range_of(const vmm_file* file) {
  const vmm_file given = read_struct(&required(file, "the file"));
  const std::shared_ptr<void> user = share_user(given.user, given.release);
  FileRange range{&required(given.path, "the path")};
  range.immutable = given.immutable;
  if (given.read == nullptr) return range;
  range.read = [read = given.read, user](std::uint64_t offset, std::span<std::byte> to) {
    check_callback(read(offset, to.data(), to.size(), user.get()), "read");
  };
  return range;
}

}  // namespace vmm::c
