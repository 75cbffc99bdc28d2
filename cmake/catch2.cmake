# Provides Catch2 3: the installed one, else conda-forge's through micromamba, else from source.

# Later builds on conda-forge need a newer libstdc++ than that of GCC 12.
set(catch2_version 3.6.0)

find_package(Catch2 3.4 QUIET)
find_program(VMM_MICROMAMBA micromamba)

if(NOT Catch2_FOUND AND VMM_MICROMAMBA)
  set(prefix ${PROJECT_BINARY_DIR}/_deps/catch2-${catch2_version})
  if(NOT EXISTS ${prefix}/include/catch2)
    message(STATUS "vmm: getting Catch2 ${catch2_version} from conda-forge")
    execute_process(
      COMMAND ${VMM_MICROMAMBA} create --yes --quiet --no-deps --prefix ${prefix}
              --channel conda-forge catch2=${catch2_version}
      COMMAND_ERROR_IS_FATAL ANY)
  endif()
  find_package(Catch2 REQUIRED PATHS ${prefix} NO_DEFAULT_PATH)
elseif(NOT Catch2_FOUND)
  include(FetchContent)
  FetchContent_Declare(Catch2 SYSTEM
    URL https://github.com/catchorg/Catch2/archive/v${catch2_version}.tar.gz
    URL_HASH SHA256=485932259a75c7c6b72d4b874242c489ea5155d17efa345eb8cc72159f49f356)
  FetchContent_MakeAvailable(Catch2)
  list(APPEND CMAKE_MODULE_PATH ${Catch2_SOURCE_DIR}/extras)
endif()

include(Catch)
