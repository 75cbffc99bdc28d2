# The vmm command, and the two libraries that it puts in front of the driver and of NVML.

include(GNUInstallDirs)

if(NOT vmm_default_backend STREQUAL "cuda" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(STATUS "vmm: the command is left out, since it needs the CUDA backend and x86-64")
  return()
endif()
get_target_property(library_type vmm_c TYPE)
if(NOT library_type STREQUAL "SHARED_LIBRARY")
  message(STATUS "vmm: the command is left out, since it needs the shared libvmm")
  return()
endif()

if(VMM_BUILD_PYTHON)
  set(command_dir vmm/bin)
  set(shim_dir vmm/bin)
  set(library vmm/libvmm.so)
else()
  set(command_dir ${CMAKE_INSTALL_BINDIR})
  set(shim_dir ${CMAKE_INSTALL_LIBDIR}/vmm)
  set(library ${CMAKE_INSTALL_LIBDIR}/libvmm.so.0)
endif()
cmake_path(ABSOLUTE_PATH command_dir BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE from)
foreach(path IN ITEMS shim_dir library)
  cmake_path(ABSOLUTE_PATH ${path} BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE to)
  file(RELATIVE_PATH to_${path} ${from} ${to})
endforeach()

add_library(vmm_run_common INTERFACE)
target_include_directories(vmm_run_common INTERFACE .)
target_link_libraries(vmm_run_common INTERFACE vmm_headers)
target_compile_definitions(vmm_run_common INTERFACE VMM_ORIGINAL_NVML="libvmm-original-nvml.so")

add_executable(vmm_command
  command/cuda_devices.cpp command/list.cpp command/main.cpp command/metrics.cpp
  command/run.cpp command/steer.cpp command/top.cpp)
target_link_libraries(vmm_command PRIVATE vmm_run_common)
cmake_path(APPEND shim ${to_shim_dir} libvmm-cuda.so)
cmake_path(APPEND nvml_shim ${to_shim_dir} libvmm-nvml.so)
target_compile_definitions(vmm_command PRIVATE VMM_VERSION="${PROJECT_VERSION}"
  VMM_PATH_TO_SHIM="${shim}" VMM_PATH_TO_NVML_SHIM="${nvml_shim}" VMM_PATH_TO_LIBRARY="${to_library}")
set_target_properties(vmm_command PROPERTIES OUTPUT_NAME vmm UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# A library that is loaded into other people's programs under `soname`. It brings its own C++
# runtime, since a preloaded one would take the place of a newer one that the program needs.
function(vmm_add_shim target file soname)
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE vmm_run_common)
  target_link_options(${target} PRIVATE -static-libstdc++ LINKER:-soname,${soname}
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
    LINKER:-Bsymbolic LINKER:-z,nodelete LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file} CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

vmm_add_shim(vmm_cuda_shim vmm-cuda libvmm-cuda.so shim/cuda_dispatch.cpp
  shim/handlers/allocation_handlers.cpp shim/handlers/context_handlers.cpp
  shim/handlers/copy_handlers.cpp shim/handlers/mapping_handlers.cpp
  shim/handlers/graph_handlers.cpp shim/handlers/pointer_handlers.cpp shim/handlers/pool_handlers.cpp shim/handlers/sharing_handlers.cpp)
target_link_libraries(vmm_cuda_shim PRIVATE vmm_cuda)
target_include_directories(vmm_cuda_shim PRIVATE ${PROJECT_SOURCE_DIR}/bindings/c/include)

# It is empty. When a program runs, the command puts a link to the real NVML in its place.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(vmm_original_nvml SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
set_target_properties(vmm_original_nvml PROPERTIES OUTPUT_NAME vmm-original-nvml)

vmm_add_shim(vmm_nvml_shim vmm-nvml libnvidia-ml.so.1 nvml/nvml.cpp)
target_link_libraries(vmm_nvml_shim PRIVATE vmm_original_nvml)
target_link_options(vmm_nvml_shim PRIVATE LINKER:--no-as-needed,--enable-new-dtags)
set_target_properties(vmm_nvml_shim PROPERTIES INSTALL_RPATH $ORIGIN)

if(VMM_INSTALL OR VMM_BUILD_PYTHON)
  install(TARGETS vmm_command RUNTIME DESTINATION ${command_dir})
  install(TARGETS vmm_cuda_shim vmm_nvml_shim vmm_original_nvml LIBRARY DESTINATION ${shim_dir})
endif()
