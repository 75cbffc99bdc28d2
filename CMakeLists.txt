cmake_minimum_required(VERSION 3.25)
project(vmm VERSION 0.3.0 DESCRIPTION "GPU virtual memory for inference engines" LANGUAGES CXX)

option(VMM_INSTALL "Install the headers and the CMake package" ${PROJECT_IS_TOP_LEVEL})
option(VMM_BUILD_C "Build the C library, libvmm" OFF)
option(VMM_BUILD_COMMAND "Build the vmm command, and the C library that it needs" OFF)
option(VMM_BUILD_PYTHON "Build the compiled part of the Python package, as pip does" OFF)

include(cmake/vmm-backend.cmake)
include(cmake/vmm-compiled.cmake)
vmm_find_backends(vmm_backends)
list(GET vmm_backends 0 vmm_default_backend)
find_package(Threads REQUIRED)

add_library(vmm_headers INTERFACE)
target_include_directories(vmm_headers INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(vmm_headers INTERFACE cxx_std_20)
target_link_libraries(vmm_headers INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

foreach(backend IN LISTS vmm_backends)
  add_library(vmm_${backend} INTERFACE)
  target_link_libraries(vmm_${backend} INTERFACE vmm_headers)
  vmm_use_backend(vmm_${backend} ${backend})
endforeach()

# The backend is not exported: the installed package chooses one on the machine that uses it.
add_library(vmm INTERFACE)
add_library(vmm::vmm ALIAS vmm)
target_link_libraries(vmm INTERFACE vmm_headers $<BUILD_INTERFACE:vmm_${vmm_default_backend}>)

vmm_add_compiled(${PROJECT_SOURCE_DIR}/src/vmm.cpp vmm_headers vmm)

if(VMM_INSTALL)
  include(cmake/install.cmake)
endif()

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/development.cmake)
endif()

if(VMM_BUILD_C OR VMM_BUILD_COMMAND OR VMM_BUILD_PYTHON)
  add_subdirectory(bindings/c)
endif()

if(VMM_BUILD_COMMAND OR VMM_BUILD_PYTHON)
  add_subdirectory(tools/vmm)
endif()

if(VMM_BUILD_PYTHON)
  add_subdirectory(bindings/python)
endif()
