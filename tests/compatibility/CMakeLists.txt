# The promised C++ names and paths, and `extern template`. A unity build would hide whether that links.

add_library(vmm_tests_extern_template OBJECT extern_template.cpp)
add_executable(vmm_tests_compatibility instances.cpp names.cpp)
foreach(target vmm_tests_extern_template vmm_tests_compatibility)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(${target} PRIVATE vmm_host Catch2::Catch2WithMain)
endforeach()
target_link_libraries(vmm_tests_compatibility PRIVATE vmm_tests_extern_template)
catch_discover_tests(vmm_tests_compatibility TEST_PREFIX host/ PROPERTIES LABELS host TIMEOUT 300)

set(name "host/extern template leaves the pausing code to one file")
add_test(NAME ${name} COMMAND ${CMAKE_NM} --demangle $<TARGET_OBJECTS:vmm_tests_extern_template>)
set_tests_properties(${name} PROPERTIES LABELS host
  PASS_REGULAR_EXPRESSION " U vmm::PausableArena<vmm::Host>::PausableArena"
  # Functions only: GCC 13 also emits one-byte constants of type traits that name these classes.
  FAIL_REGULAR_EXPRESSION " [TtW] [^\n]*vmm::detail::(PauseSteps|ResumeSteps|RegionImpl)::")

set(name "host/the public headers are those that were promised")
add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -Dinclude_dir=${PROJECT_SOURCE_DIR}/include
                              -P ${CMAKE_CURRENT_SOURCE_DIR}/include_paths.cmake)
set_tests_properties(${name} PROPERTIES LABELS host)
