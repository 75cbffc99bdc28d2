# Each source is one program, bench_<name>. The baselines call the driver directly.

file(GLOB sources CONFIGURE_DEPENDS *.cu)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  # They measure the header-only library. A debug build only shows that they compile.
  target_link_libraries(bench_${name}
                        PRIVATE vmm_cuda CUDA::cuda_driver $<$<CONFIG:Debug>:vmm_engine>)
endforeach()

add_test(NAME benchmarks/compare COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/test_compare.py)
