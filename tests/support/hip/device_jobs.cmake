# Gives vmm_tests_hip its kernels, if there is a HIP compiler. CMake's own HIP language needs a whole
# ROCm installation, and this needs only Clang, the headers and the device libraries.

find_program(VMM_HIP_COMPILER NAMES amdclang++ hipcc HINTS ENV ROCM_PATH PATHS /opt/rocm
             PATH_SUFFIXES bin)
set(VMM_HIP_FLAGS --offload-arch=native CACHE STRING "A list of flags for the tests' HIP kernels")

if(NOT VMM_HIP_COMPILER)
  if(VMM_REQUIRE_GPU)
    message(FATAL_ERROR "vmm: the tests' kernels need a HIP compiler. Set VMM_HIP_COMPILER")
  endif()
  return()
endif()

set(source ${CMAKE_CURRENT_LIST_DIR}/device_jobs.hip)
set(object ${CMAKE_CURRENT_BINARY_DIR}/device_jobs.o)
add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
  COMMAND ${VMM_HIP_COMPILER} -x hip -std=c++20 -O2 -fPIC -Wall -Wextra -Wpedantic -Wconversion
          ${VMM_HIP_FLAGS} -DVMM_BACKEND_HIP -D__HIP_PLATFORM_AMD__
          -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/tests
          -MD -MF ${object}.d -c ${source} -o ${object})
target_sources(vmm_tests_hip PRIVATE ${object})
target_compile_definitions(vmm_tests_hip PRIVATE VMM_HAS_DEVICE_JOBS)
