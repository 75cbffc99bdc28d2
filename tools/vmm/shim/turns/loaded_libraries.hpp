#pragma once

#include <link.h>

#include <cstddef>
#include <string_view>

namespace vmm::run {

/// Whether the path of a loaded library contains `part`. Unlike `dlopen`, it does not wait for a
/// library that is being loaded.
inline bool is_library_loaded(std::string_view part) {
  const auto is_it = [](dl_phdr_info* library, std::size_t /*size*/, void* wanted) {
    const std::string_view path{library->dlpi_name};
    return path.find(*static_cast<std::string_view*>(wanted)) != std::string_view::npos ? 1 : 0;
  };
  return ::dl_iterate_phdr(is_it, &part) != 0;
}

}  // namespace vmm::run
