# The CUDA libraries on host memory, as a project of its own. See docs/contributing.md.

cmake_minimum_required(VERSION 3.25)
project(vmm_cuda_stand_in LANGUAGES CXX)

find_package(CUDAToolkit 13 REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion)
include_directories(../.. ../../../include)
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})

# Builds lib<name>.so.<major>, which exports the symbols that match `patterns`. Programs ask for
# those of a toolkit library at a version that is named after the file.
function(add_stand_in name major patterns)
  set(target ${name}_${major})
  set(version lib${name}.so.${major})
  if(major EQUAL 1)
    set(version "")
  endif()
  set(script ${PROJECT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "${version} { global: ${patterns}; local: *; };\n")

  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES
                        OUTPUT_NAME ${name} SUFFIX .so.${major} LINK_DEPENDS ${script})
  target_link_options(${target} PRIVATE LINKER:--version-script=${script}
                      LINKER:-Bsymbolic LINKER:--no-undefined LINKER:-z,nodelete)
endfunction()

file(GLOB driver_sources CONFIGURE_DEPENDS driver/*.cpp)
add_stand_in(cuda 1 "cu*" ${driver_sources})
target_link_libraries(cuda_1 PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_stand_in(nvidia-ml 1 "nvml*" libraries/nvml.cpp driver/call.cpp)

add_executable(nvidia-smi nvidia_smi.cpp driver/call.cpp)
target_link_libraries(nvidia-smi PRIVATE Threads::Threads)
set_target_properties(nvidia-smi PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_library(runtime OBJECT runtime/devices.cpp runtime/graphs.cpp runtime/kernels.cpp
            runtime/memory.cpp runtime/streams.cpp)
add_library(blas OBJECT libraries/cublas.cpp)
add_library(blas_lt OBJECT libraries/cublas_lt.cpp)

set(majors 12 13)
set(runtime_versions 12080 13020)
foreach(major runtime_version IN ZIP_LISTS majors runtime_versions)
  add_stand_in(cudart ${major} "cuda*; __cuda*" runtime/version.cpp $<TARGET_OBJECTS:runtime>)
  target_compile_definitions(cudart_${major} PRIVATE VMM_RUNTIME_VERSION=${runtime_version})
  add_stand_in(cublas ${major} "cublas*" $<TARGET_OBJECTS:blas>)
  add_stand_in(cublasLt ${major} "cublas*" $<TARGET_OBJECTS:blas_lt>)
  foreach(name cudart cublas cublasLt)
    target_link_libraries(${name}_${major} PRIVATE cuda_1)
  endforeach()
endforeach()
