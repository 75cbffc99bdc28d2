# Each source is one program, on the default backend. If that is a GPU's, there is a second,
# <name>_host. The one on Host is a test.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE vmm::vmm)
  if(vmm_default_backend STREQUAL "cuda")
    target_link_libraries(${name} PRIVATE CUDA::cudart_static)
  endif()

  set(on_host ${name})
  if(NOT vmm_default_backend STREQUAL "host")
    set(on_host ${name}_host)
    add_executable(${on_host} ${source})
    target_link_libraries(${on_host} PRIVATE vmm_host)
  endif()
  add_test(NAME example/${name} COMMAND ${on_host})
  set_tests_properties(example/${name} PROPERTIES LABELS example TIMEOUT 300)
endforeach()
