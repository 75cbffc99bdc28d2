#pragma once

// Marks a definition in an `-inl.hpp` file. Public headers include those files, unless VMM_COMPILED
// is defined: then src/vmm.cpp compiles them, once.
#ifdef VMM_COMPILED
#define VMM_INLINE
#else
#define VMM_INLINE inline
#endif
