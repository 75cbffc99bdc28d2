#pragma once

// VMM_INLINE marks a definition in an `-inl.hpp` file. Public headers include those files, unless
// VMM_COMPILED is defined: then <vmm/implementation.hpp> compiles them, once.
#ifdef VMM_COMPILED
#define VMM_INLINE
#else
#define VMM_INLINE inline
#define VMM_HEADER_ONLY
#endif

namespace vmm::detail {

/// Does nothing. Opening a device calls it, so that the linker's message says what is wrong if it
/// finds no definition, or two.
#ifdef VMM_COMPILED
void include_vmm_implementation_hpp_in_exactly_one_file();
#else
[[gnu::always_inline]] inline void include_vmm_implementation_hpp_in_exactly_one_file() {}
#endif

}  // namespace vmm::detail
