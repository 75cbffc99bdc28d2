# libvmm.so: the default backend and Host, behind vmm.h.

include(CheckLanguage)
include(GNUInstallDirs)

add_library(vmm_c SHARED src/allocation.cpp src/arena.cpp src/boundary.cpp src/dlpack.cpp
            src/hooks.cpp src/pausing.cpp src/tags.cpp)
add_library(vmm::c ALIAS vmm_c)
target_include_directories(vmm_c PUBLIC include)
target_compile_definitions(vmm_c PRIVATE VMM_VERSION="${PROJECT_VERSION}")
target_link_libraries(vmm_c PRIVATE vmm::vmm ${CMAKE_DL_LIBS})
target_link_options(vmm_c PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map
  LINKER:-z,nodelete) # Its threads and exit handlers outlive a dlclose.
set_target_properties(vmm_c PROPERTIES
  OUTPUT_NAME vmm
  SOVERSION 0
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  INSTALL_RPATH_USE_LINK_PATH ON
  UNITY_BUILD ON # Each translation unit would instantiate the whole library again.
  UNITY_BUILD_BATCH_SIZE 0)

set(kernel_language "")
if(vmm_default_backend STREQUAL "cuda")
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_NVCC_EXECUTABLE)
    include(${PROJECT_SOURCE_DIR}/cmake/nvcc.cmake)
    set_target_properties(vmm_c PROPERTIES
      CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 20)
    set(kernel_language CUDA)
  endif()
elseif(vmm_default_backend STREQUAL "hip")
  check_language(HIP)
  if(CMAKE_HIP_COMPILER)
    enable_language(HIP)
    set_target_properties(vmm_c PROPERTIES
      HIP_ARCHITECTURES "${CMAKE_HIP_ARCHITECTURES}" HIP_STANDARD 20)
    set(kernel_language HIP)
  endif()
endif()

if(kernel_language)
  target_sources(vmm_c PRIVATE src/kernels.cu)
  set_source_files_properties(src/kernels.cu PROPERTIES
    LANGUAGE ${kernel_language} SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_definitions(vmm_c PRIVATE VMM_HAS_KERNELS)
elseif(NOT vmm_default_backend STREQUAL "host")
  message(STATUS "vmm: no GPU compiler, so libvmm.so has no detect_changes, pack or verify")
endif()

if(VMM_INSTALL)
  install(TARGETS vmm_c LIBRARY)
  install(FILES include/vmm.h TYPE INCLUDE)
endif()

if(VMM_BUILD_TESTS)
  enable_language(C)
  add_executable(vmm_tests_c tests/test_vmm.c)
  target_link_libraries(vmm_tests_c PRIVATE vmm_c)
  add_test(NAME c COMMAND vmm_tests_c)
endif()
