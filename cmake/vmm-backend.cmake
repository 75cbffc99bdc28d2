# Chooses a backend. The source tree and the installed package share this file.

cmake_policy(VERSION 3.25)

set(VMM_BACKEND auto CACHE STRING "The backend behind vmm::DefaultBackend: auto, cuda, hip or host")
set_property(CACHE VMM_BACKEND PROPERTY STRINGS auto cuda hip host)

# Looks for VMM_HIP_INCLUDE_DIR and VMM_HIP_LIBRARY.
function(vmm_find_hip)
  set(rocm HINTS ENV ROCM_PATH PATHS /opt/rocm)
  find_path(VMM_HIP_INCLUDE_DIR hip/hip_runtime_api.h ${rocm} PATH_SUFFIXES include)
  find_library(VMM_HIP_LIBRARY amdhip64 ${rocm} PATH_SUFFIXES lib)
endfunction()

# Sets `result` to the backends that VMM_BACKEND allows and this machine can compile. The first is
# the default, and the last is always `host`.
function(vmm_find_backends result)
  if(NOT VMM_BACKEND MATCHES "^(auto|cuda|hip|host)$")
    message(FATAL_ERROR "vmm: VMM_BACKEND is '${VMM_BACKEND}', not auto, cuda, hip or host")
  endif()
  set(backends "")

  if(VMM_BACKEND MATCHES "auto|cuda")
    find_package(CUDAToolkit QUIET)
    find_path(VMM_CUDA_INCLUDE_DIR cuda.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
    if(VMM_CUDA_INCLUDE_DIR)
      list(APPEND backends cuda)
    elseif(VMM_BACKEND STREQUAL "cuda")
      message(FATAL_ERROR "vmm: cuda.h was not found. Set CUDAToolkit_ROOT or VMM_CUDA_INCLUDE_DIR")
    endif()
  endif()

  if(VMM_BACKEND MATCHES "auto|hip")
    vmm_find_hip()
    if(VMM_HIP_INCLUDE_DIR AND VMM_HIP_LIBRARY)
      list(APPEND backends hip)
    elseif(VMM_BACKEND STREQUAL "hip")
      message(FATAL_ERROR
        "vmm: HIP was not found. Set ROCM_PATH, or VMM_HIP_INCLUDE_DIR and VMM_HIP_LIBRARY")
    endif()
  endif()

  list(APPEND backends host)
  list(GET backends 0 default)
  message(STATUS "vmm: the default backend is ${default} (VMM_BACKEND=${VMM_BACKEND})")
  set(${result} ${backends} PARENT_SCOPE)
endfunction()

# Makes `backend` the default for all that links the INTERFACE library `target`.
function(vmm_use_backend target backend)
  string(TOUPPER ${backend} name)
  target_compile_definitions(${target} INTERFACE VMM_BACKEND_${name})

  if(backend STREQUAL "cuda")
    target_include_directories(${target} SYSTEM INTERFACE ${VMM_CUDA_INCLUDE_DIR})
    if(IS_DIRECTORY ${VMM_CUDA_INCLUDE_DIR}/cccl) # CUDA 13 keeps CCCL apart.
      target_include_directories(${target} SYSTEM INTERFACE ${VMM_CUDA_INCLUDE_DIR}/cccl)
    endif()
  elseif(backend STREQUAL "hip")
    target_compile_definitions(${target} INTERFACE __HIP_PLATFORM_AMD__)
    target_include_directories(${target} SYSTEM INTERFACE ${VMM_HIP_INCLUDE_DIR})
    target_link_libraries(${target} INTERFACE ${VMM_HIP_LIBRARY})
  endif()
endfunction()
