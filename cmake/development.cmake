# Builds the tests, examples and benchmarks. A project that embeds vmm never reads this file.

option(VMM_BUILD_TESTS "Build the tests" ON)
option(VMM_BUILD_EXAMPLES "Build the examples" ON)
option(VMM_BUILD_BENCHMARKS "Build the benchmarks, which need CUDA" OFF)
option(VMM_REQUIRE_GPU "Fail the GPU tests where they would be skipped for want of a device" OFF)

if(VMM_REQUIRE_GPU AND vmm_default_backend STREQUAL "host")
  message(FATAL_ERROR "vmm: VMM_REQUIRE_GPU needs the cuda or hip backend")
endif()
if(VMM_BUILD_BENCHMARKS AND NOT vmm_default_backend STREQUAL "cuda")
  message(FATAL_ERROR "vmm: VMM_BUILD_BENCHMARKS needs the cuda backend")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(warnings -Wall -Wextra -Wpedantic -Wconversion)
target_compile_options(vmm_engine PRIVATE ${warnings})
set_target_properties(vmm_engine PROPERTIES CXX_EXTENSIONS OFF EXPORT_COMPILE_COMMANDS ON)
if("hip" IN_LIST vmm_backends) # It has tests even where CUDA is the default.
  target_link_libraries(vmm_engine PRIVATE vmm_hip)
endif()
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>"
  # The code that nvcc generates for the host compiler cannot pass -Wpedantic.
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Wconversion>")

if("cuda" IN_LIST vmm_backends AND (VMM_BUILD_TESTS OR VMM_BUILD_BENCHMARKS))
  include(cmake/nvcc.cmake)
endif()

enable_testing()
if(VMM_BUILD_TESTS)
  add_subdirectory(tests)
endif()
if(VMM_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(VMM_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
