#pragma once

#include <cstddef>

#include "support/faulty.hpp"
#include "vmm/backend/host.hpp"

/// The backend that unit tests share, with the sizes that `small_machine` gives it.
namespace vmm::test::small {

using Fake = Faulty<Host>;

inline constexpr std::size_t page = small_machine.granularity;
inline constexpr std::size_t chunk = 128 * page;

}  // namespace vmm::test::small
