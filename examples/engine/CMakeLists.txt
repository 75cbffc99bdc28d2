# A project of its own, built against an installed vmm: see docs/guide.md.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_CUDA_ARCHITECTURES 90 CACHE STRING "The GPU architectures to compile for")
project(engine LANGUAGES CXX CUDA)

find_package(vmm 0.3 REQUIRED)
find_package(CUDAToolkit REQUIRED)

if(CMAKE_VERSION VERSION_LESS 3.25.2) # The first version that knows this flag of nvcc.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)

add_executable(engine engine.cu)
target_link_libraries(engine PRIVATE vmm::vmm CUDA::cublas)
