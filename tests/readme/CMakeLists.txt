# The README's C++, as it stands, with each backend as the default.

set(readme ${PROJECT_SOURCE_DIR}/README.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${readme})
file(READ ${readme} text)
if(text MATCHES "```cpp.*```cpp" OR NOT text MATCHES "```cpp\n([^`]*)```")
  message(FATAL_ERROR "vmm: README.md must have one block of C++")
endif()
file(CONFIGURE OUTPUT readme.cpp CONTENT "@CMAKE_MATCH_1@" @ONLY)

foreach(backend IN LISTS vmm_backends)
  set(target vmm_tests_readme_${backend})
  add_executable(${target} ${CMAKE_CURRENT_BINARY_DIR}/readme.cpp)
  target_link_libraries(${target} PRIVATE vmm_${backend} vmm_engine)
  set(name "host/the README's program runs as it stands where the default backend is ${backend}")
  add_test(NAME ${name} COMMAND ${target})
  set_tests_properties(${name} PROPERTIES LABELS host TIMEOUT 300)
endforeach()
