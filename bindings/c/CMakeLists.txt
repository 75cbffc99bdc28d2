# libvmm: the default backend and Host, behind vmm.h.

include(CheckLanguage)
include(GNUInstallDirs)

set(library_type SHARED)
if(DEFINED BUILD_SHARED_LIBS AND NOT BUILD_SHARED_LIBS AND NOT VMM_BUILD_PYTHON)
  set(library_type STATIC)
endif()

add_library(vmm_c ${library_type} src/allocation.cpp src/arena.cpp src/boundary.cpp
            src/dlpack.cpp src/group.cpp src/growable.cpp src/hooks.cpp src/offloading.cpp
            src/pausing.cpp src/process.cpp src/residency.cpp src/sharing.cpp
            src/streaming.cpp src/tags.cpp)
add_library(vmm::c ALIAS vmm_c)
target_include_directories(vmm_c PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(vmm_c PRIVATE VMM_VERSION="${PROJECT_VERSION}")
target_link_libraries(vmm_c PRIVATE $<BUILD_INTERFACE:vmm::vmm> Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(vmm_c PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/src/exports.map
  LINKER:-z,nodelete) # Its threads and exit handlers outlive a dlclose.
set_target_properties(vmm_c PROPERTIES
  EXPORT_NAME c
  OUTPUT_NAME vmm
  SOVERSION 0
  POSITION_INDEPENDENT_CODE ON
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
  message(STATUS "vmm: no GPU compiler, so libvmm has none of the features that need kernels")
endif()

# What a static library leaves to the link of its user, who may have neither C++ nor CUDA enabled.
set(runtime_to_find "")
if(library_type STREQUAL "STATIC")
  set(cxx_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
  list(FILTER cxx_runtime INCLUDE REGEX "c\\+\\+|^m$")
  foreach(library IN LISTS cxx_runtime)
    target_link_libraries(vmm_c INTERFACE $<$<NOT:$<LINK_LANGUAGE:CXX>>:${library}>)
  endforeach()
  # As for the shared library, in case the user is one.
  target_link_options(vmm_c INTERFACE LINKER:-z,nodelete)

  if(kernel_language STREQUAL "CUDA")
    target_link_libraries(vmm_c PRIVATE $<BUILD_INTERFACE:CUDA::cudart_static>)
    set(runtime_to_find cudart)
  elseif(vmm_default_backend STREQUAL "hip")
    set(runtime_to_find amdhip64)
  endif()
endif()

if(VMM_INSTALL)
  install(TARGETS vmm_c EXPORT vmm-c-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(FILES include/vmm.h TYPE INCLUDE)
  install(EXPORT vmm-c-targets NAMESPACE vmm:: DESTINATION ${package_dir})
  configure_file(vmm-c.cmake.in vmm-c.cmake @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/vmm-c.cmake DESTINATION ${package_dir})
endif()

if(VMM_BUILD_TESTS)
  enable_language(C)
  foreach(name IN ITEMS offloading serving streaming vmm)
    add_executable(vmm_tests_c_${name} tests/test_${name}.c)
    target_link_libraries(vmm_tests_c_${name} PRIVATE vmm_c)
    add_test(NAME c/${name} COMMAND vmm_tests_c_${name})
  endforeach()
endif()
