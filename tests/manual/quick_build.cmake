# The manual's builds, unoptimised and without the examples, and installed in the temporary home folder.
foreach(language C CXX CUDA)
  set(CMAKE_${language}_FLAGS_RELEASE -O0 CACHE STRING "")
endforeach()
set(VMM_BUILD_EXAMPLES OFF CACHE BOOL "")
set(CMAKE_INSTALL_PREFIX $ENV{HOME}/.local CACHE PATH "")
