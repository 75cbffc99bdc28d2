#include "cuda_stand_in/driver/physical_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "cuda_stand_in/controls.hpp"
#include "cuda_stand_in/driver/call.hpp"
#include "cuda_stand_in/driver/capacity.hpp"
#include "cuda_stand_in/driver/devices.hpp"
#include "cuda_stand_in/driver/settings.hpp"

namespace vmm::cuda_stand_in {
namespace {

std::size_t peak_bytes = 0;

std::size_t used_on_all() { return capacity().used_by_this_process(); }

detail::FileDescriptor make_memory_file() {
  return {::memfd_create("cuda_stand_in", MFD_CLOEXEC), "memfd_create"};
}

/// Holds all memory that is not shareable, so that it needs no descriptor for each handle.
struct CommonFile {
  detail::FileDescriptor file = make_memory_file();
  off_t size = 0;
};

}  // namespace

PhysicalMemory::PhysicalMemory(int device, std::size_t size, MemoryProperties properties)
    : device_(device), properties_(properties), counted_(size) {
  require(size <= settings().capacity, CUDA_ERROR_OUT_OF_MEMORY);
  const auto length = static_cast<off_t>(size);
  if (properties.shareable) {
    own_file_ = make_memory_file();
    pages_ = {own_file_.get(), 0, length};
  } else {
    auto& common = immortal<CommonFile>();
    pages_ = {common.file.get(), common.size, length};
    common.size += length;
  }
  require(::ftruncate(pages_.fd, pages_.offset + length) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  capacity().take(device, size);
  peak_bytes = std::max(peak_bytes, used_on_all());
}

PhysicalMemory::PhysicalMemory(int device, detail::FileDescriptor file, off_t offset, off_t size)
    : device_(device), own_file_(std::move(file)), pages_{own_file_.get(), offset, size} {
  ++imports;
}

PhysicalMemory::~PhysicalMemory() {
  if (counted_ == 0) --imports;
  capacity().give_back(device_, counted_);
  if (pages_.fd == own_file_.get()) return;
  ::fallocate(pages_.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, pages_.offset, pages_.size);
}

extern "C" {

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return serve([&] {
    require_no_fault();
    *free = capacity().free_bytes(current_device());
    *total = settings().capacity;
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
