cmake_minimum_required(VERSION 3.25)
project(c_consumer LANGUAGES ${LANGUAGE}) # C or CXX, and not the other.

if(METHOD STREQUAL "add_subdirectory")
  set(VMM_BUILD_C ON)
  add_subdirectory(vmm)
else()
  find_package(vmm REQUIRED)
  find_package(vmm 0.3 REQUIRED COMPONENTS c)
endif()

set_source_files_properties(main.c PROPERTIES LANGUAGE ${LANGUAGE})
add_executable(engine main.c)
target_link_libraries(engine PRIVATE vmm::c)
add_library(plugin MODULE main.c) # A static vmm::c must be fit for a shared library too.
target_link_libraries(plugin PRIVATE vmm::c)
target_link_options(plugin PRIVATE LINKER:--no-undefined)
set_target_properties(engine plugin PROPERTIES CXX_STANDARD 17 C_STANDARD 99)
