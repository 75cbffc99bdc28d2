#include "torch_library.hpp"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

namespace vmm::torch {
namespace {

/// A virtual table begins with an offset and the type's identity. Objects point past them.
constexpr std::size_t table_header = 2;

[[noreturn]] void refuse(const std::string& missing) {
  throw std::runtime_error{"vmm does not know this build of PyTorch: it has no " + missing};
}

/// Such as "allocate(unsigned long)". Empty if the function is not exported.
std::string signature_of(void* method) {
  Dl_info info{};
  if (::dladdr(method, &info) == 0 || info.dli_saddr != method) return {};
  const std::unique_ptr<char, void (*)(void*)> demangled{
      abi::__cxa_demangle(info.dli_sname, nullptr, nullptr, nullptr), std::free};
  std::string text = demangled ? demangled.get() : "";
  constexpr std::string_view hip_stream = "ihipStream_t";
  if (const std::size_t at = text.find(hip_stream); at != std::string::npos) {
    text.replace(at, hip_stream.size(), "CUstream_st");
  }
  const std::size_t scope_end = text.rfind("::", text.find('('));
  return scope_end != std::string::npos ? text.substr(scope_end + 2) : "";
}

/// The signature in each slot of an exported virtual table.
std::vector<std::string> signatures_in(void* table) {
  Dl_info info{};
  void* entry = nullptr;
  ::dladdr1(table, &info, &entry, RTLD_DL_SYMENT);
  const std::size_t count = static_cast<const ElfW(Sym)*>(entry)->st_size / sizeof(void*);
  std::vector<std::string> signatures;
  for (std::size_t i = table_header; i < count; ++i) {
    signatures.push_back(signature_of(static_cast<void**>(table)[i]));
  }
  return signatures;
}

void**& table_of(void* object) { return *static_cast<void***>(object); }

template <class Function>
void assign(Function& function, void* address) {
  function = reinterpret_cast<Function>(address);
}

void* call(int (*runtime_malloc)(void**, std::size_t), std::size_t size) {
  void* data = nullptr;
  return runtime_malloc(&data, size) == 0 ? data : nullptr;
}

}  // namespace

TorchLibrary::TorchLibrary(const char* path, SegmentFunctions segments)
    : handle_(::dlopen(path, RTLD_NOW | RTLD_NOLOAD)) {
  if (handle_ == nullptr) refuse(path);
  allocator_ = *static_cast<void**>(symbol({"_ZN3c104cuda20CUDACachingAllocator9allocatorE",
                                            "_ZN3c103hip19HIPCachingAllocator9allocatorE"}));

  // The caching allocator exports none of its functions, and their slots differ between versions.
  // The pluggable allocator has the same base class and exports them, so it tells which is which.
  const std::vector<std::string> signatures =
      signatures_in(symbol({"_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE"}));
  slot_count_ = signatures.size();
  void** const table = table_of(allocator_);
  const auto find = [&](auto& function, const std::string& signature) {
    const auto found = std::ranges::find(signatures, signature);
    if (found == signatures.end()) refuse("CUDAAllocator::" + signature);
    const auto slot = static_cast<std::size_t>(found - signatures.begin());
    assign(function, table[slot]);
    return slot;
  };
  const std::string pool = "std::pair<unsigned long long, unsigned long long>";
  slots_ = {
      find(original_.allocate, "allocate(unsigned long)"),
      find(original_.raw_alloc, "raw_alloc(unsigned long)"),
      find(original_.raw_alloc_with_stream, "raw_alloc_with_stream(unsigned long, CUstream_st*)"),
      find(original_.empty_cache, "emptyCache(" + pool + ")"),
      find(original_.begin_routing,
           "beginAllocateToPool(signed char, " + pool + ", std::function<bool (CUstream_st*)>)"),
      find(original_.end_routing, "endAllocateToPool(signed char, " + pool + ")")};
  find(raw_delete_, "raw_delete(void*)");
  const std::size_t release = find(release_pool_, "releasePool(signed char, " + pool + ")");

  // The pluggable allocator does not override these two, which are declared next.
  assign(pool_use_count_, table[release + 1]);
  create_pool_ = table[release + 2];
  // PyTorch 2.10 passes a pool's allocator by pointer. Early builds of 2.11 do too, so the
  // constructor of `MemPool` is asked, and not the version.
  create_pool_takes_pointer_ =
      ::dlsym(handle_,
              "_ZN2at4cuda7MemPoolC1EPN3c104cuda20CUDACachingAllocator13CUDAAllocatorEbbb") !=
          nullptr ||
      ::dlsym(handle_, "_ZN2at4cuda7MemPoolC1EPN3c103hip19HIPCachingAllocator12HIPAllocatorEbbb") !=
          nullptr;

  std::shared_ptr<void> (*create_allocator)(std::function<void*(std::size_t, int, Stream)>,
                                            std::function<void(void*, std::size_t, int, Stream)>) =
      nullptr;
  assign(create_allocator, symbol({"_ZN5torch4cuda22CUDAPluggableAllocator21createCustomAllocatorES"
                                   "t8functionIFPvmiP11CUstream_stEES2_IFvS3_miS5_EE",
                                   "_ZN5torch4cuda22CUDAPluggableAllocator21createCustomAllocatorES"
                                   "t8functionIFPvmiP12ihipStream_tEES2_IFvS3_miS5_EE"}));
  segment_allocator_ = create_allocator(segments.allocate, segments.free);

  assign(get_device_, symbol({"cudaGetDevice", "hipGetDevice"}));
  const bool cuda = ::dlsym(handle_, "cudaMalloc") != nullptr;
  const auto as_torch_calls = [&](const char* name) {
    void* preloaded = ::dlsym(RTLD_DEFAULT, name);
    return preloaded != nullptr ? preloaded : symbol({name});
  };
  assign(plain_malloc_, symbol({cuda ? "cudaMalloc" : "hipMalloc"}));
  assign(default_malloc_, as_torch_calls(cuda ? "cudaMalloc" : "hipMalloc"));
  assign(free_, as_torch_calls(cuda ? "cudaFree" : "hipFree"));
}

void TorchLibrary::wrap_allocator(const AllocatorFunctions& wrappers) const {
  // The table is read-only, so the allocator gets a copy. It lasts as long as the process.
  void** const copy = new void*[table_header + slot_count_];
  std::copy_n(table_of(allocator_) - table_header, table_header + slot_count_, copy);
  void** const table = copy + table_header;
  table[slots_.allocate] = reinterpret_cast<void*>(wrappers.allocate);
  table[slots_.raw_alloc] = reinterpret_cast<void*>(wrappers.raw_alloc);
  table[slots_.raw_alloc_with_stream] = reinterpret_cast<void*>(wrappers.raw_alloc_with_stream);
  table[slots_.empty_cache] = reinterpret_cast<void*>(wrappers.empty_cache);
  table[slots_.begin_routing] = reinterpret_cast<void*>(wrappers.begin_routing);
  table[slots_.end_routing] = reinterpret_cast<void*>(wrappers.end_routing);
  std::atomic_ref{table_of(allocator_)}.store(table);
}

std::optional<int> TorchLibrary::use_count(int device, PoolId id) const {
  try {
    return pool_use_count_(allocator_, static_cast<DeviceIndex>(device), id);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

bool TorchLibrary::is_any_pool_in_use(int device, const std::vector<PoolId>& pools) const {
  return std::ranges::any_of(pools,
                             [&](PoolId id) { return use_count(device, id).value_or(0) > 0; });
}

bool TorchLibrary::create_pool(int device, PoolId id) const {
  if (use_count(device, id)) return false;
  const auto index = static_cast<DeviceIndex>(device);
  if (create_pool_takes_pointer_) {
    reinterpret_cast<void (*)(void*, DeviceIndex, PoolId, void*)>(create_pool_)(
        allocator_, index, id, segment_allocator_.get());
  } else {
    reinterpret_cast<void (*)(void*, DeviceIndex, PoolId, std::shared_ptr<void>)>(create_pool_)(
        allocator_, index, id, segment_allocator_);
  }
  return true;
}

int TorchLibrary::current_device() const {
  int device = 0;
  get_device_(&device);  // After a failure PyTorch's own call fails too, and raises.
  return device;
}

void* TorchLibrary::default_malloc(std::size_t size) const { return call(default_malloc_, size); }

void* TorchLibrary::plain_malloc(std::size_t size) const { return call(plain_malloc_, size); }

void* TorchLibrary::symbol(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    if (void* found = ::dlsym(handle_, name)) return found;
  }
  refuse(*names.begin());
}

bool is_out_of_memory(const std::exception& error) noexcept {
  return std::strcmp(typeid(error).name(), "N3c1016OutOfMemoryErrorE") == 0;
}

}  // namespace vmm::torch
