cmake_minimum_required(VERSION 3.25)
project(vmm_torch_memory_saver LANGUAGES C)

# It links only the C library, because every process that inherits LD_PRELOAD loads it.
find_package(Threads REQUIRED)
add_library(preload MODULE src/preload.c)
target_include_directories(preload PRIVATE ../c/include)
target_compile_definitions(preload PRIVATE _GNU_SOURCE)
target_compile_options(preload PRIVATE -Wall -Wextra -Wconversion)
target_link_libraries(preload PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(preload PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)

# Users pick a file by name. One build serves both modes and every runtime.
foreach(variant preload preload_cu12 preload_cu13 torch)
  install(PROGRAMS $<TARGET_FILE:preload> DESTINATION .
          RENAME torch_memory_saver_hook_mode_${variant}.abi3.so)
endforeach()
