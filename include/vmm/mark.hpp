#pragma once

#include "vmm/detail/base/require_cpp20.hpp"

namespace vmm {

/// What a pause does with some bytes of a buffer.
enum class Mark {
  inherit,  ///< What the tag's `Contents` say.
  keep,
  skip,
};

}  // namespace vmm
