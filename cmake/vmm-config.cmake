# The entry point of find_package(vmm).

include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/vmm-backend.cmake)

if(NOT TARGET vmm::c)
  set(vmm_c_NOT_FOUND_MESSAGE "vmm::c is missing: vmm was installed without VMM_BUILD_C")
  include(${CMAKE_CURRENT_LIST_DIR}/vmm-c.cmake OPTIONAL)
endif()
if(TARGET vmm::c)
  set(vmm_c_FOUND TRUE)
elseif(vmm_FIND_REQUIRED_c)
  set(vmm_FOUND FALSE)
  set(vmm_NOT_FOUND_MESSAGE ${vmm_c_NOT_FOUND_MESSAGE})
  return()
endif()

if(TARGET vmm::vmm)
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/vmm-targets.cmake)
vmm_find_backends(vmm_backends)
list(GET vmm_backends 0 vmm_default_backend)
vmm_use_backend(vmm::vmm ${vmm_default_backend})

include(${CMAKE_CURRENT_LIST_DIR}/vmm-compiled.cmake)
if(CMAKE_CXX_COMPILER_LOADED) # A project in C alone can still link vmm::c.
  vmm_add_compiled(${CMAKE_CURRENT_LIST_DIR}/vmm.cpp vmm::vmm_headers vmm::vmm)
endif()
