# An executable of its own, because it replaces operator new and some of libc. So do sanitizers.
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
if("${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${build_type}}" MATCHES "-fsanitize")
  return()
endif()

add_executable(vmm_tests_system_faults backup_cache.cpp file_rescue.cpp interpose.cpp
               limited_system.cpp named_quota.cpp sweep.cpp ../support/bytes.cpp
               ../support/temporary_file.cpp)
set_target_properties(vmm_tests_system_faults PROPERTIES UNITY_BUILD OFF)
target_include_directories(vmm_tests_system_faults PRIVATE ..)
target_link_libraries(vmm_tests_system_faults
                      PRIVATE vmm_host vmm_engine Catch2::Catch2WithMain ${CMAKE_DL_LIBS})
catch_discover_tests(vmm_tests_system_faults TEST_PREFIX host/ PROPERTIES LABELS host TIMEOUT 300)
