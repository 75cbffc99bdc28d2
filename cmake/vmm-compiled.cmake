# Defines vmm::compiled. The source tree and the installed package share this file.

# The library is built by the project that links it, with that project's compiler and flags, and not
# at all if nothing does. `headers` is the target with no backend, and `default` the one with.
function(vmm_add_compiled source headers default)
  if(TARGET vmm::compiled) # An imported target is local to a directory, but this one is not.
    return()
  endif()

  # It does not depend on the backend, so one build serves them all.
  add_library(vmm_engine STATIC EXCLUDE_FROM_ALL ${source})
  target_compile_definitions(vmm_engine PUBLIC VMM_COMPILED)
  target_link_libraries(vmm_engine PUBLIC ${headers})
  set_target_properties(vmm_engine PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Code for a shared library would otherwise make every call through a table, and inline none.
  target_compile_options(vmm_engine PRIVATE -fno-semantic-interposition)

  add_library(vmm_compiled INTERFACE)
  add_library(vmm::compiled ALIAS vmm_compiled)
  target_link_libraries(vmm_compiled INTERFACE vmm_engine ${default})
endfunction()
