#include "stand_ins/cuda/driver/physical_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <string>
#include <utility>

#include "stand_ins/cuda/controls.hpp"
#include "stand_ins/cuda/driver/call.hpp"
#include "stand_ins/cuda/driver/capacity.hpp"
#include "stand_ins/cuda/driver/contexts.hpp"
#include "stand_ins/cuda/driver/devices.hpp"
#include "stand_ins/cuda/driver/settings.hpp"

namespace vmm::cuda_stand_in {
namespace {

std::size_t peak_bytes = 0;

std::size_t used_on_all() { return capacity().used_by_this_process(); }

detail::FileDescriptor make_memory_file(const std::string& name) {
  return {::memfd_create(name.c_str(), MFD_CLOEXEC), "memfd_create"};
}

/// Holds all memory that is not shareable, so that it needs no descriptor for each handle.
struct CommonFile {
  detail::FileDescriptor file = make_memory_file("cuda_stand_in");
  off_t size = 0;
};

}  // namespace

detail::HostMemory::Handle set_pages_aside(std::size_t size) {
  auto& common = immortal<CommonFile>();
  const detail::HostMemory::Handle pages{common.file.get(), common.size, static_cast<off_t>(size)};
  require(::ftruncate(pages.fd, pages.offset + pages.size) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  common.size += pages.size;
  return pages;
}

void require_descriptor_type(CUmemAllocationHandleType type) {
  require(type != CU_MEM_HANDLE_TYPE_FABRIC, CUDA_ERROR_NOT_PERMITTED);
  require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}

PhysicalMemory::PhysicalMemory(int device, std::size_t size, MemoryProperties properties)
    : device_(device), properties_(properties) {
  require(size <= settings().capacity, CUDA_ERROR_OUT_OF_MEMORY);
  if (properties.shareable) {
    // The file's name tells an importer the board, and whether the memory is RDMA-capable.
    const int board = device == on_host ? on_host : board_of(device);
    own_file_ = make_memory_file("cuda_stand_in " + std::to_string(board) +
                                 (properties.rdma ? " 1" : " 0"));
    pages_ = {own_file_.get(), 0, static_cast<off_t>(size)};
    require(::ftruncate(pages_.fd, pages_.size) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  } else {
    pages_ = set_pages_aside(size);
  }
  take_capacity();
}

PhysicalMemory::PhysicalMemory(int device, detail::HostMemory::Handle pages, Cost cost)
    : device_(device), pages_(pages) {
  if (cost == Cost::its_size) take_capacity();
}

PhysicalMemory::PhysicalMemory(int device, detail::FileDescriptor file, off_t offset, off_t size,
                               MemoryProperties properties)
    : device_(device),
      properties_(properties),
      own_file_(std::move(file)),
      pages_{own_file_.get(), offset, size} {
  mark_unrestorable();
}

std::shared_ptr<PhysicalMemory> PhysicalMemory::import(int fd) {
  std::error_code error;
  std::istringstream words{
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), error).string()};
  std::string file;
  int board = 0;
  MemoryProperties properties;
  struct stat status{};
  require(fd != 0);
  require(words >> file >> board >> properties.rdma && file == "/memfd:cuda_stand_in" &&
              ::fstat(fd, &status) == 0,
          CUDA_ERROR_UNKNOWN);
  const int device = board == on_host ? on_host : ordinal_of_board(board);
  return std::make_shared<PhysicalMemory>(
      device, detail::FileDescriptor{detail::HostMemory::duplicate(fd), "import"}, 0,
      status.st_size, properties);
}

void PhysicalMemory::take_capacity() {
  if (device_ == on_host) return;
  capacity().take(device_, size());
  counted_ = size();
  peak_bytes = std::max(peak_bytes, used_on_all());
}

PhysicalMemory::~PhysicalMemory() {
  if (is_unrestorable_) --unrestorable;
  if (counted_ != 0) capacity().give_back(device_, counted_);
  if (pages_.fd == own_file_.get()) return;
  ::fallocate(pages_.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, pages_.offset, pages_.size);
}

extern "C" {

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return serve([&] {
    require_no_fault();
    const int device = current_device();
    if (free != nullptr) *free = capacity().free_bytes(device);
    if (total != nullptr) *total = settings().capacity;
  });
}

std::size_t cuda_stand_in_bytes_in_use() {
  std::size_t bytes = 0;
  serve([&] { bytes = used_on_all(); });
  return bytes;
}

std::size_t cuda_stand_in_take_peak_bytes() {
  std::size_t bytes = 0;
  serve([&] { bytes = std::exchange(peak_bytes, used_on_all()); });
  return bytes;
}

}  // extern "C"
}  // namespace vmm::cuda_stand_in
