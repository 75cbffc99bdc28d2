# Defines vmm::compiled. The source tree and the installed package share this file.

# The library is built by the project that links it, with that project's compiler and flags, and not
# at all if nothing does. `headers` is the target with no backend, and `default` the one with.
function(vmm_add_compiled source headers default)
  # The package can be found more than once, and by a project that has no C++.
  if(TARGET vmm::compiled OR NOT CMAKE_CXX_COMPILER_LOADED)
    return()
  endif()

  # It has `Host` and the default backend.
  add_library(vmm_engine STATIC EXCLUDE_FROM_ALL ${source})
  target_compile_definitions(vmm_engine PUBLIC VMM_COMPILED)
  target_link_libraries(vmm_engine PUBLIC ${headers} PRIVATE ${default})
  set_target_properties(vmm_engine PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Code for a shared library would otherwise make every call through a table, and inline none.
  target_compile_options(vmm_engine PRIVATE -fno-semantic-interposition)

  add_library(vmm_compiled INTERFACE)
  add_library(vmm::compiled ALIAS vmm_compiled)
  target_link_libraries(vmm_compiled INTERFACE vmm_engine ${default})
endfunction()
