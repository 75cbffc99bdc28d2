# A program that exports nothing, and plugins that hide their symbols in each of the two usual ways.

add_executable(vmm_tests_shared_libraries program.cpp ../support/child.cpp)
set_target_properties(vmm_tests_shared_libraries PROPERTIES UNITY_BUILD OFF)
target_include_directories(vmm_tests_shared_libraries PRIVATE ..)
target_link_libraries(vmm_tests_shared_libraries
                      PRIVATE vmm_host vmm_engine Catch2::Catch2WithMain)

foreach(kind hidden scripted)
  set(target vmm_tests_plugin_${kind})
  add_library(${target} MODULE plugin.cpp)
  target_include_directories(${target} PRIVATE ..)
  target_link_libraries(${target} PRIVATE vmm_host)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${kind})
  add_dependencies(vmm_tests_shared_libraries ${target})
endforeach()
set_target_properties(vmm_tests_plugin_hidden PROPERTIES
                      CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_link_options(vmm_tests_plugin_scripted PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin.map)

catch_discover_tests(vmm_tests_shared_libraries TEST_PREFIX host/
                     PROPERTIES LABELS host TIMEOUT 300)
