# Installs the headers and a relocatable package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/vmm)
set(version_file ${PROJECT_BINARY_DIR}/vmm-config-version.cmake)
# A program that was written for one release works with every later one.
write_basic_package_version_file(${version_file} COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/vmm TYPE INCLUDE)
install(TARGETS vmm vmm_headers EXPORT vmm-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT vmm-targets NAMESPACE vmm:: DESTINATION ${package_dir})
install(FILES cmake/vmm-backend.cmake cmake/vmm-compiled.cmake cmake/vmm-config.cmake src/vmm.cpp
              ${version_file}
        DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)
