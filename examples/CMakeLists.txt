# Each source is one program, and a test on Host. engine/ is a project of its own.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name}_host ${source})
  target_link_libraries(${name}_host PRIVATE vmm_host vmm_engine)
  add_test(NAME example/${name} COMMAND ${name}_host)
  set_tests_properties(example/${name} PROPERTIES LABELS example TIMEOUT 300)
endforeach()

# The README's example, on the default backend.
add_executable(sleep_and_wake EXCLUDE_FROM_ALL sleep_and_wake.cpp)
target_link_libraries(sleep_and_wake PRIVATE vmm::vmm)
if(vmm_default_backend STREQUAL "cuda")
  target_link_libraries(sleep_and_wake PRIVATE CUDA::cudart_static)
endif()
