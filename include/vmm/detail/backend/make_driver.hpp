#pragma once

#include <memory>

namespace vmm::detail {

class Driver;

/// It is defined in driver_for.hpp. A backend that <vmm/implementation.hpp> compiles declares its
/// own `extern`, so that other files generate no code for it.
template <class B>
std::shared_ptr<const Driver> make_driver(const typename B::Context& context);

}  // namespace vmm::detail
