#pragma once

// Every public header reaches this before any of its code. A missing file ends the compilation with
// one error, where `#error` would go on to report each use of C++20.
#if __cplusplus <= 201703L
#include <vmm needs C++20. From older C++, use its C library: vmm.h, or vmm::c in CMake>
#endif
