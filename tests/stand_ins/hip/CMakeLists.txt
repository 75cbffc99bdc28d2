# A libamdhip64 for tests, and the HIP tests' runs on it. See docs/backends.md.

# It has the real library's file name, so LD_LIBRARY_PATH puts it in that one's place.
file(REAL_PATH ${VMM_HIP_LIBRARY} real_library)
string(REGEX MATCH "\\.so(\\.[0-9]+)?[^/]*$" unused ${real_library})
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(vmm_hip_stand_in SHARED ${sources})
set_target_properties(vmm_hip_stand_in PROPERTIES
  OUTPUT_NAME amdhip64 SUFFIX .so${CMAKE_MATCH_1}
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(vmm_hip_stand_in PRIVATE __HIP_PLATFORM_AMD__)
target_include_directories(vmm_hip_stand_in PRIVATE ../..)
target_include_directories(vmm_hip_stand_in SYSTEM PRIVATE ${VMM_HIP_INCLUDE_DIR})
target_link_libraries(vmm_hip_stand_in PRIVATE vmm_headers)
set_target_properties(vmm_hip_stand_in PROPERTIES
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/versions.map)
target_link_options(vmm_hip_stand_in PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/versions.map)

add_dependencies(vmm_tests_hip vmm_hip_stand_in)
target_link_libraries(vmm_tests_hip PRIVATE ${CMAKE_DL_LIBS})

# Runs `program` under each profile. Further arguments are ENVIRONMENT_MODIFICATIONs.
function(vmm_test_on_stand_in name program)
  set(changes LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR} ${ARGN})
  foreach(version 6.4 7.2 7.14)
    add_test(NAME stand-in/${version}/${name} COMMAND ${program})
    set_tests_properties(stand-in/${version}/${name} PROPERTIES
      LABELS stand-in TIMEOUT 600
      ENVIRONMENT VMM_HIP_STAND_IN=${version} ENVIRONMENT_MODIFICATION "${changes}")
  endforeach()
endfunction()

vmm_test_on_stand_in(suite vmm_tests_hip)

if(VMM_BUILD_C)
  vmm_test_on_stand_in(c/serving vmm_tests_c_serving)
  vmm_test_on_stand_in(c/vmm vmm_tests_c_vmm)
  # They pass with no device too, so they have to say that they found one.
  foreach(version 6.4 7.2 7.14)
    set_tests_properties(stand-in/${version}/c/serving stand-in/${version}/c/vmm
                         PROPERTIES PASS_REGULAR_EXPRESSION "passed on host and hip")
  endforeach()

  enable_language(C)
  add_subdirectory(${PROJECT_SOURCE_DIR}/bindings/torch_memory_saver preload EXCLUDE_FROM_ALL)
  add_executable(vmm_tests_preloaded ../../hip/preloaded.c)
  target_link_libraries(vmm_tests_preloaded PRIVATE vmm_hip)
  add_dependencies(vmm_tests_preloaded preload vmm_c)
  set(preloading LD_PRELOAD=set:$<TARGET_FILE:preload>
                 LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:vmm_c>)
  vmm_test_on_stand_in(preload vmm_tests_preloaded ${preloading})
endif()
