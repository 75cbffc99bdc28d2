# The compiled modules of the Python package, and its copy of libvmm.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Builds the extension module `name`, such as vmm._native, from the .cpp files in a folder. It is on
# the stable ABI of Python 3.10, and links libvmm. Its target is `name` with _ for each dot.
function(vmm_add_extension name folder)
  string(REPLACE "." "_" target ${name})
  string(REPLACE "." "/" path ${name})
  cmake_path(GET path FILENAME file)
  cmake_path(GET path PARENT_PATH package)
  file(RELATIVE_PATH to_library /${package} /vmm)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)

  add_library(${target} MODULE ${sources})
  target_include_directories(${target} PRIVATE src)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_definitions(${target} PRIVATE Py_LIMITED_API=0x030A0000)
  target_link_libraries(${target} PRIVATE vmm::c Python::Module Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags) # Ahead of LD_LIBRARY_PATH.
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${file} SUFFIX .abi3.so
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    INSTALL_RPATH $ORIGIN/${to_library}
    UNITY_BUILD ON
    UNITY_BUILD_BATCH_SIZE 0)
  install(TARGETS ${target} LIBRARY DESTINATION ${package})
endfunction()

vmm_add_extension(vmm._native src/native)
vmm_add_extension(vmm.torch._internals._allocator src/torch)
vmm_add_extension(vmm.torch._internals._tensors src/tensors)

# A wheel cannot hold a symbolic link, and two copies of the library would each have their own
# arenas. So vmm/libvmm.so is the library, for linkers and for programs that name that file, and
# vmm/libvmm.so.0 is an empty library that depends on it, for programs that ask for the soname.
set(empty ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
file(CONFIGURE OUTPUT ${empty} CONTENT "")
add_library(vmm_file_name SHARED ${empty}) # Linking to this records a dependency on "libvmm.so".
set_target_properties(vmm_file_name PROPERTIES OUTPUT_NAME vmm LIBRARY_OUTPUT_DIRECTORY file_name)

get_target_property(soversion vmm_c SOVERSION)
add_library(vmm_soname MODULE ${empty})
target_link_libraries(vmm_soname PRIVATE vmm_file_name)
target_link_options(vmm_soname PRIVATE LINKER:--no-as-needed,--disable-new-dtags)
set_target_properties(vmm_soname PROPERTIES
  OUTPUT_NAME vmm SUFFIX .so.${soversion} INSTALL_RPATH $ORIGIN)

install(TARGETS vmm_c LIBRARY DESTINATION vmm NAMELINK_SKIP)
install(CODE "
  set(library \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/vmm/libvmm.so\")
  file(RENAME \"\${library}.${soversion}\" \"\${library}\")")
install(TARGETS vmm_soname LIBRARY DESTINATION vmm)
install(FILES ../c/include/vmm.h DESTINATION vmm)
