#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstddef>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "model.cuh"

namespace bench {

/// A file with a model's bytes after a header of an odd size. Writing it fills the page cache.
class ModelFile {
 public:
  ModelFile(const Device& device, const Model& model, const std::string& directory)
      : path_(directory + "/vmm-model-" + std::to_string(getpid())) {
    std::ofstream file;
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(path_, std::ios::binary);
    std::string bytes(1001, ' ');
    std::size_t offset = bytes.size();
    file << bytes;
    for (const vmm::Buffer& buffer : model.buffers()) {
      bytes.resize(buffer.size());
      device.copy(bytes.data(), buffer.data(), buffer.size());
      file << bytes;
      // Immutable, so that it is the backup on any file system.
      ranges_.push_back(
          {buffer.data(), buffer.size(), {.path = path_, .offset = offset, .immutable = true}});
      offset += buffer.size();
    }
  }
  ModelFile(const ModelFile&) = delete;
  ModelFile& operator=(const ModelFile&) = delete;
  ~ModelFile() { unlink(path_.c_str()); }

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::vector<vmm::LoadRange>& ranges() const { return ranges_; }

  void drop_from_page_cache() const {
    const int file = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    const bool dropped = fsync(file) == 0 && posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0;
    close(file);
    if (!dropped) throw std::runtime_error("cannot drop " + path_ + " from the page cache");
  }

 private:
  std::string path_;
  std::vector<vmm::LoadRange> ranges_;
};

}  // namespace bench
