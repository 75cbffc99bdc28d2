# The entry point of find_package(vmm).

if(TARGET vmm::vmm)
  return()
endif()

include(CMakeFindDependencyMacro)
find_dependency(Threads)

include(${CMAKE_CURRENT_LIST_DIR}/vmm-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/vmm-backend.cmake)
vmm_find_backends(vmm_backends)
list(GET vmm_backends 0 vmm_default_backend)
vmm_use_backend(vmm::vmm ${vmm_default_backend})

include(${CMAKE_CURRENT_LIST_DIR}/vmm-compiled.cmake)
vmm_add_compiled(${CMAKE_CURRENT_LIST_DIR}/vmm.cpp vmm::vmm_headers vmm::vmm)
