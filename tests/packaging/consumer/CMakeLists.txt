cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)
enable_testing() # Any test that vmm added would be listed.

if(METHOD STREQUAL "add_subdirectory")
  add_subdirectory(vmm)
elseif(METHOD STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(vmm URL ${PROJECT_SOURCE_DIR}/vmm.tar)
  FetchContent_MakeAvailable(vmm)
else()
  find_package(vmm 0.1 REQUIRED) # As a program for the first release asks.
  find_package(vmm ${vmm_VERSION} REQUIRED) # As a second dependency would ask.
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE vmm::vmm)

add_executable(compiled_consumer EXCLUDE_FROM_ALL main.cpp)
target_link_libraries(compiled_consumer PRIVATE vmm::compiled)
