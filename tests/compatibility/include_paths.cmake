# Fails unless the headers outside detail/ are exactly those in include_paths.txt.

file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/include_paths.txt promised REGEX "^vmm/")
file(GLOB_RECURSE present RELATIVE ${include_dir} ${include_dir}/*)
list(FILTER present EXCLUDE REGEX "^vmm/detail/")

set(missing ${promised})
list(REMOVE_ITEM missing ${present})
set(unlisted ${present})
list(REMOVE_ITEM unlisted ${promised})
if(missing OR unlisted)
  message(FATAL_ERROR "Promised but gone: ${missing}\nPublic but not listed: ${unlisted}")
endif()
