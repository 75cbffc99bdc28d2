#include "support/temporary_file.hpp"

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace vmm::test {

TemporaryFile::TemporaryFile(std::span<const std::byte> bytes, const std::string& name)
    : path_(std::filesystem::temp_directory_path() / (name + "-XXXXXX")) {
  if (::close(::mkstemp(path_.data())) != 0) throw std::runtime_error{"cannot make " + path_};
  overwrite(0, bytes);
}

TemporaryFile::~TemporaryFile() { ::unlink(path_.c_str()); }

void TemporaryFile::overwrite(std::size_t offset, std::span<const std::byte> bytes) const {
  const auto before = std::filesystem::last_write_time(path_);
  std::fstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(path_, std::ios::in | std::ios::out | std::ios::binary);
  file.seekp(static_cast<std::streamoff>(offset));
  file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  file.close();
  std::filesystem::last_write_time(path_, before + std::chrono::seconds{1});
}

}  // namespace vmm::test
