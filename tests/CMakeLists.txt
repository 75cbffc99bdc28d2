include(${PROJECT_SOURCE_DIR}/cmake/catch2.cmake)

# The sources that go into one backend's executable only.
set(host_sources unit/*.cpp coding/*.cpp)
set(cuda_sources cuda/*.cpp cuda/*.cu support/cuda/*.cu)
set(hip_sources hip/*.cpp)

# On a GPU, the suite makes and compares gigabytes. The simulation runs for simulated hours. The
# linker keeps one copy of an inline function, so every file that uses the policy is optimised.
set_source_files_properties(support/bytes.cpp unit/command_policy.cpp unit/command_simulation.cpp
                            PROPERTIES COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)

foreach(backend IN LISTS vmm_backends)
  file(GLOB sources CONFIGURE_DEPENDS
       suite/*.cpp support/*.cpp support/${backend}/*.cpp ${${backend}_sources})
  set(target vmm_tests_${backend})
  add_executable(${target} ${sources})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ../tools/vmm)
  target_link_libraries(${target} PRIVATE vmm_${backend} vmm_engine Catch2::Catch2WithMain)
  target_compile_definitions(${target} PRIVATE $<$<BOOL:${VMM_REQUIRE_GPU}>:VMM_REQUIRE_GPU>)
  # GCC takes each source of a unity build for a header, where file-local types are suspect.
  target_compile_options(${target} PRIVATE
                         $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endforeach()

# A skip is read from a closing summary that has no failures. The exit status will not do: Catch2
# before 3.7 gives 4 both for a skip and for four failed assertions.
set(skipped "test cases: [0-9 |]+(passed[0-9 |]+)?skipped.")
string(APPEND skipped "assertions: [-0-9 |]+(passed([0-9 |]+skipped)?|none -)..$")

catch_discover_tests(vmm_tests_host TEST_PREFIX host/
                     PROPERTIES LABELS host TIMEOUT 300 SKIP_REGULAR_EXPRESSION "${skipped}")

# A process takes a second to start on a GPU and some cases fill the device, so each GPU executable
# is one test, run alone. It counts as skipped only when the reason is that there is no device.
foreach(backend IN LISTS vmm_backends)
  if(NOT backend STREQUAL "host")
    add_test(NAME ${backend}/all COMMAND vmm_tests_${backend})
    set_tests_properties(${backend}/all PROPERTIES LABELS ${backend} RUN_SERIAL ON
                         SKIP_REGULAR_EXPRESSION "message:\n  no device.*${skipped}")
  endif()
endforeach()

if("hip" IN_LIST vmm_backends)
  include(support/hip/device_jobs.cmake)
  add_subdirectory(stand_ins/hip)
endif()

add_subdirectory(shared_libraries)
add_subdirectory(system_faults)
