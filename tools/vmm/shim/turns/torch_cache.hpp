#pragma once

// PyTorch keeps freed memory in a cache, which it empties only when the driver refuses an
// allocation. The shim cannot use a refusal for that: inside a memory pool, and so under
// `torch.compile`'s graphs, PyTorch would not try again. It calls `empty_cache` itself instead.

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "common/system.hpp"
#include "shim/turns/loaded_libraries.hpp"

namespace vmm::run {

class TorchCache {
 public:
  [[nodiscard]] static bool is_loaded() { return is_library_loaded(allocator_library); }

  /// Nothing unless the program has loaded PyTorch's own allocator, of release 2.8 or later.
  [[nodiscard]] static std::optional<TorchCache> find() {
    if (!is_loaded()) return std::nullopt;
    void* const library = ::dlopen(main_library, RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return std::nullopt;
    const AtEnd close{[&] { ::dlclose(library); }};
    void* const current = ::dlsym(library, "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
    const std::optional<std::size_t> slot = slot_of_empty_cache(library);
    if (current == nullptr || !slot) return std::nullopt;
    void* const allocator = *static_cast<void**>(current);
    if (allocator == nullptr) return std::nullopt;
    void* const function = (*static_cast<void***>(allocator))[*slot];
    if (!is_allocator_code(function)) return std::nullopt;
    return TorchCache{allocator, reinterpret_cast<EmptyCache>(function)};
  }

  /// Whether this thread's call comes from that allocator. If it is a `cudaMalloc`, the allocator
  /// has got to the point at which it would empty its cache itself.
  [[nodiscard]] static bool is_caller() {
    if (!is_loaded()) return false;
    std::array<void*, 32> frames{};
    const int count = ::backtrace(frames.data(), static_cast<int>(frames.size()));
    return std::any_of(frames.begin(), frames.begin() + count, is_allocator_code);
  }

  /// As `torch.cuda.empty_cache()`. It takes the allocator's lock, which is recursive.
  void empty() const noexcept try { empty_cache_(allocator_, {}); } catch (...) {
    return;  // Some releases refuse while a pool is in use. The cache then stays as it is.
  }

 private:
  using Pool = std::pair<unsigned long long, unsigned long long>;
  using EmptyCache = void (*)(void* allocator, Pool pool);

  static constexpr const char* main_library = "libtorch_cuda.so";
  static constexpr std::string_view allocator_library = "libc10_cuda.so";

  TorchCache(void* allocator, EmptyCache empty_cache)
      : allocator_(allocator), empty_cache_(empty_cache) {}

  static bool is_allocator_code(const void* address) {
    Dl_info info{};
    return ::dladdr(address, &info) != 0 &&
           std::string_view{info.dli_fname}.ends_with(allocator_library);
  }

  /// The allocator exports no function, and its virtual table differs between releases. The
  /// pluggable allocator has the same base class and exports both.
  static std::optional<std::size_t> slot_of_empty_cache(void* library) {
    constexpr std::size_t table_header = 2;
    void* const table =
        ::dlsym(library, "_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE");
    void* const function = ::dlsym(
        library,
        "_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator10emptyCacheESt4pairIyyE");
    Dl_info info{};
    void* symbol = nullptr;
    if (table == nullptr || function == nullptr) return std::nullopt;
    if (::dladdr1(table, &info, &symbol, RTLD_DL_SYMENT) == 0 || symbol == nullptr)
      return std::nullopt;
    const std::size_t size = static_cast<const ElfW(Sym)*>(symbol)->st_size / sizeof(void*);
    const auto slots = std::span{static_cast<void**>(table), size}.subspan(table_header);
    if (std::ranges::count(slots, function) != 1) return std::nullopt;
    return std::ranges::find(slots, function) - slots.begin();
  }

  void* allocator_;
  EmptyCache empty_cache_;
};

}  // namespace vmm::run
