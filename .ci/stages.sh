# The stages of CI, each a function stage_<name>. They run in the root of the checkout.
# shellcheck shell=bash disable=SC2034,SC2154 # Variables come from and go to the other scripts.

stages=(format test tidy headers nvcc hip packaging bindings torch manual asan tsan fuzz)
stages_on_request=(long)
compile_only_stages=(headers nvcc tidy)

export VMM_BUILD_DIR=${VMM_BUILD_DIR:-$PWD/build}/ci CMAKE_GENERATOR=Ninja

# Compilers take up to a tenth less time if their heap is in huge pages.
huge_pages=GLIBC_TUNABLES=glibc.malloc.hugetlb=1
export CMAKE_CXX_COMPILER_LAUNCHER="env;$huge_pages" CMAKE_CUDA_COMPILER_LAUNCHER="env;$huge_pages"

# Every translation unit parses the headers again, so the suite is compiled in a few big ones.
cmake_flags=(-DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DCMAKE_UNITY_BUILD=ON
  -DCMAKE_UNITY_BUILD_BATCH_SIZE=16)
strict_flags=(-std=c++20 -Iinclude -Wall -Wextra -Wpedantic -Wconversion -Werror)

# Clang compiles the library in half of GCC's time.
quick_cxx=clang++-$llvm
[[ -z $full ]] || quick_cxx=g++

cuda_root=$(realpath "$(dirname "$(command -v nvcc)")/..")
cuda_flags=(-DVMM_BACKEND_CUDA -isystem "$cuda_root/include" -isystem "$cuda_root/include/cccl")
hip_flags=(-DVMM_BACKEND_HIP -D__HIP_PLATFORM_AMD__ -isystem "$triton/hip-include")
host_flags=(-DVMM_BACKEND_HOST -include .ci/no_vendor.hpp)
hip_cmake_flags=(-DVMM_BACKEND=hip "-DVMM_HIP_INCLUDE_DIR=$triton/hip-include"
  "-DVMM_HIP_LIBRARY=$hip_runtime/lib/libamdhip64.so"
  # The runtime needs the libstdc++ that lies beside it.
  "-DCMAKE_EXE_LINKER_FLAGS=-L$hip_runtime/lib -Wl,-rpath,$hip_runtime/lib")

# Runs a command only with --full.
if_full() { [[ -z $full ]] || "$@"; }

# Lists the C++ and CUDA files under the given folders.
all_sources() {
  find "$@" -regextype posix-extended -regex '.*\.(hpp|cpp|cuh|cu)' | sort
}

# Lists those of one kind, which the path tells: host (needs no vendor), cuda, hip or nvcc.
# It leaves out <vmm/implementation.hpp> and its test, which cannot share a unit with other files.
sources() {
  all_sources "${@:2}" | awk -v wanted="$1" '
    { kind = /\.cuh?$/ ? "nvcc" : /\/(cuda|nvtx)/ ? "cuda" : /\/hip/ ? "hip" : "host" }
    kind == wanted && !/\/implementation/'
}

# Runs the given command on each line of the input, in parallel, with the line in place of {}.
for_each() {
  xargs --max-procs="$(nproc)" --replace={} env "$huge_pages" "$@"
}

# Writes a translation unit that includes each file named in the input, and prints its path.
# Each file's main gets another name.
combine() {
  local unit=$VMM_BUILD_DIR/combined/$1
  mkdir -p "$(dirname "$unit")"
  awk -v root="$PWD" '{ print "#define main main_" NR " // NOLINT"
    print "#include \"" root "/" $0 "\""; print "#undef main" }' >"$unit"
  echo "$unit"
}

# Builds and tests a preset with Clang.
test_preset() {
  local build=$VMM_BUILD_DIR/$1 cases=('~[slow]')
  [[ -z $full ]] || cases=()
  cmake --preset "$1" -B "$build" "${cmake_flags[@]}" "-DCMAKE_CXX_COMPILER=clang++-$llvm"
  cmake --build "$build" --parallel "$(nproc)" --target vmm_tests_host
  # Not through CTest, since a sanitised process for each case would take most of the time.
  seq 0 7 | for_each "$build/tests/vmm_tests_host" --shard-count 8 --shard-index {} "${cases[@]}"
}

stage_format() {
  { all_sources include src tests tools examples benchmarks && find tests -name '*.hip' -o -name '*.c'; } |
    xargs "clang-format-$llvm" --dry-run --Werror
  shellcheck .ci/{check_cpp17,run} .ci/*.sh scripts/* tests/packaging/{c_library,command,engine,rmm/run,run} \
    tests/{fuzz,implementation}/run
  python3 .ci/check_docs.py
  python3 .ci/check_driver_functions.py "$newest_cuda/nvidia/cu13/include" "$cuda_root/include"
  python3 benchmarks/chart.py | diff docs/speed.svg -
}

# The README's two commands. With --full the benchmarks are built too, but not run.
stage_test() {
  scripts/test -DCMAKE_COMPILE_WARNING_AS_ERROR=ON "-DVMM_BUILD_BENCHMARKS=${full:-0}"
  python3 benchmarks/test_compare.py
  # Without a device the GPU suite must show as skipped, and not as passed.
  CUDA_VISIBLE_DEVICES='' ctest --test-dir "$VMM_BUILD_DIR/test" -R cuda/all | grep '(Skipped)'
  # With --full it is built for CUDA too, before it finds that there is no device.
  scripts/example -DCMAKE_COMPILE_WARNING_AS_ERROR=ON ${full:+-DVMM_BACKEND=cuda}
}

# Compiles each header named in the input alone, with the compiler and flags given.
compile_alone() {
  for_each "$@" "${strict_flags[@]}" -fsyntax-only -include {} -include {} -x c++ /dev/null
}

# Lists the headers of one kind: the public ones, and with --full the private ones too.
headers() { sources "$1" include | awk -v full="$full" 'full || !/\/detail\//'; }

# Each header compiles alone, and sees a vendor's headers only if its name says that it needs them.
# Under C++17 each public one gives one error. Both compilers use one standard library, so one is
# enough to find a missing include; other stages build all the code with each.
stage_headers() {
  python3 .ci/check_includes.py
  local compiler kind
  for kind in host cuda hip; do
    local -n flags=${kind}_flags
    # GCC would spend a quarter of its time on collecting garbage.
    headers "$kind" | compile_alone g++ "${flags[@]}" -DVMM_COMPILED --param=ggc-min-heapsize=2000000
    for compiler in g++ "clang++-$llvm"; do
      sources "$kind" include | grep -v /detail/ | for_each .ci/check_cpp17 {} "$compiler" "${flags[@]}"
    done
  done
  # Those that include an -inl.hpp file do so only header-only.
  if_full compile_alone "clang++-$llvm" "${host_flags[@]}" < <(grep -rl 'ifndef VMM_COMPILED' include)
  for compiler in g++ "clang++-$llvm"; do
    .ci/check_cpp17 include/vmm/coding/gpu_kernels.cuh "$compiler"
  done
  .ci/check_cpp17 include/vmm/implementation.hpp g++
  CXX=$quick_cxx tests/implementation/run "${cuda_flags[@]}"
}

# Each device header compiles alone, and the other headers can be included from a .cu file.
compile_headers_with_nvcc() {
  {
    { sources host include && sources cuda include; } | combine headers.cu
    sources nvcc include | while read -r header; do combine "$header.cu" <<<"$header"; done
  } | for_each nvcc -std=c++20 -Iinclude -DVMM_BACKEND_CUDA -Werror=all-warnings \
    -Xcompiler=-Wall,-Wextra,-Wconversion,-Werror --compile {} --output-file {}.o
}

stage_nvcc() {
  if_full compile_headers_with_nvcc
  # The test stage has used the toolkit's own CCCL. Later ones changed what a resource must have.
  g++ "${strict_flags[@]}" -isystem "$cccl/include/cccl" "${cuda_flags[@]}" -fsyntax-only -x c++ - <<<'
    #include <vmm/interop/cuda_resource.hpp>
    static_assert(CCCL_VERSION >= 3001000);'
}

stage_packaging() {
  (
    if_full tests/packaging/engine
    export CXX=clang++-$llvm
    if_full tests/packaging/run add_subdirectory host -DVMM_BACKEND=host
    tests/packaging/c_library shared host
    if_full tests/packaging/c_library static hip "${hip_cmake_flags[@]}"
    if_full tests/packaging/run FetchContent cuda
    CXX=g++ PATH=$tools:$PATH tests/packaging/run conan cuda
  ) &
  if_full tests/packaging/run find_package cuda
  if_full tests/packaging/run find_package hip "${hip_cmake_flags[@]}"
  if_full tests/packaging/c_library static cuda
  if_full tests/packaging/command
  CLANG_TIDY=clang-tidy-$llvm tests/packaging/rmm/run
  wait $!
}

stage_tidy() {
  # Clang includes this header, which CUDA 13 has dropped.
  local missing_header
  missing_header=$(combine compatibility/texture_fetch_functions.h </dev/null)

  local common="-- ${strict_flags[*]} -Itests -Itools/vmm -isystem $catch2/include"
  # The first unit for Host has the implementation, so those for the vendors leave it out.
  local host="$common ${host_flags[*]}"
  local hip="$common ${hip_flags[*]} -DVMM_COMPILED"
  local cuda="$common ${cuda_flags[*]} -DVMM_COMPILED --cuda-host-only --cuda-path=$cuda_root"
  cuda+=" -Wno-unknown-cuda-version -isystem $(dirname "$missing_header")"
  # It defines the runtime's functions, so it cannot share a unit with CUDA code.
  local stand_in="$common ${cuda_flags[*]} -DVMM_RUNTIME_VERSION=CUDART_VERSION"

  # Of the macros that CMake gives the command, only the names matter here.
  local command="$common ${cuda_flags[*]} -Ibindings/c/include" macro
  for macro in VERSION ORIGINAL_NVML PATH_TO_SHIM PATH_TO_NVML_SHIM PATH_TO_LIBRARY; do
    command+=" -DVMM_$macro=__FILE__"
  done

  # The static analyser starts only from a unit's own functions. So it checks one small program
  # alone, and follows its calls into the library.
  xargs --max-procs="$(nproc)" --max-lines=1 env "$huge_pages" \
    "clang-tidy-$llvm" --quiet --config-file=.clang-tidy <<EOF
$({ sources cuda include tests && sources nvcc include tests && sources nvcc benchmarks examples; } |
    grep -v -e ^tests/stand_ins/cuda/ -e ^tests/packaging/rmm/ | combine cuda.cu) $cuda
$({ sources host include tests && sources host examples; } | combine host.cpp) $host
$(sources host tests/packaging) --checks=-*,clang-analyzer-*,-clang-analyzer-optin.* $host
$(sources hip include tests | combine hip.cpp) $hip
$(all_sources tests/implementation | xargs) $host -DVMM_COMPILED
$(all_sources tests/stand_ins/cuda | combine cuda_stand_in.cpp) $stand_in
$(all_sources tools | combine command.cpp) $command
EOF
}

stage_asan() { test_preset asan; }

stage_tsan() { test_preset tsan; }

# The sweeps and walks that the other stages leave out, or cut short.
stage_long() {
  local build=$VMM_BUILD_DIR/long
  cmake --preset test -B "$build" -DVMM_BACKEND=host
  cmake --build "$build" --parallel "$(nproc)" --target vmm_tests_host
  printf '%s\n' '[.long]' '[model]' | VMM_MODEL_STEPS=400000 for_each "$build/tests/vmm_tests_host" {}
  CXX=clang++-$llvm tests/fuzz/run 60
  VMM_EVERY_STEP=1 VMM_WALK_STEPS=5000 VMM_DIFFERENTIAL_SECONDS=120 test_torch 2.11 -- \
    --numprocesses="$(nproc)" -k 'test_signals_and_exit or test_walk or test_differential'
}
