#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace vmm::test {

/// A new file, which is deleted with this unless it was renamed.
class TemporaryFile {
 public:
  explicit TemporaryFile(std::span<const std::byte> bytes, const std::string& name = "vmm-test");
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  [[nodiscard]] const std::string& path() const { return path_; }

  /// In place. It also moves the time of modification on, however coarse the clock is.
  void overwrite(std::size_t offset, std::span<const std::byte> bytes) const;

 private:
  std::string path_;
};

}  // namespace vmm::test
