cmake_minimum_required(VERSION 3.25)
project(engine LANGUAGES CXX)
enable_testing() # Any test that vmm added would be listed.

if(METHOD STREQUAL "add_subdirectory")
  add_subdirectory(vmm)
elseif(METHOD STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(vmm URL ${PROJECT_SOURCE_DIR}/vmm.tar)
  FetchContent_MakeAvailable(vmm)
else()
  find_package(vmm 0.3 REQUIRED)
  find_package(vmm ${vmm_VERSION} REQUIRED) # As a second dependency would ask.
endif()

add_executable(engine main.cpp)
if(COMPILED)
  target_link_libraries(engine PRIVATE vmm::compiled)
else()
  target_link_libraries(engine PRIVATE vmm::vmm)
endif()
