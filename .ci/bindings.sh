# The stage for bindings/. It uses the variables and functions of stages.sh.
# shellcheck shell=bash disable=SC2154

# Unoptimised, since compiling the library is most of this stage's time.
pip_flags=(--quiet --disable-pip-version-check --no-deps
  --config-settings=cmake.build-type=Debug
  --config-settings=cmake.define.CMAKE_CXX_FLAGS_DEBUG=-O0
  --config-settings=cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON)

# Fails unless a library exports just the symbols that a file lists.
check_exports() {
  nm --dynamic --defined-only --extern-only --just-symbols "$1" | LC_ALL=C sort |
    diff --unified "$2" -
}

# Checks the libvmm.so in a folder from plain C. Further arguments go to the linker.
test_c_library() {
  local folder=$1 program
  shift
  check_exports "$folder/libvmm.so" bindings/c/exported_symbols.txt
  if readelf --dynamic "$folder/libvmm.so" | grep 'NEEDED.*libcuda'; then
    echo "$folder/libvmm.so must not link the above" >&2
    return 1
  fi
  local flags=(-Wall -Wextra -Wpedantic -Wconversion -Werror -Ibindings/c/include
    "-L$folder" "-Wl,-rpath,$folder" -lvmm "$@")
  for program in test_offloading test_serving test_streaming test_vmm; do
    cc -std=c99 "bindings/c/tests/$program.c" "${flags[@]}" -o "$folder/$program"
    "$folder/$program"
  done
  readelf --dynamic "$folder/test_vmm" | grep --fixed-strings '[libvmm.so.0]' >/dev/null
}

# Fails unless the contents of a wheel allow its tag, manylinux_2_28, and it bundles no library.
check_wheel() {
  local glibc
  glibc=$("$python" -m auditwheel show "$1" | grep --only-matching '"manylinux_2_[0-9]*' |
    sed --quiet 1p)
  if [[ $1 != *-manylinux_2_28_x86_64.whl ]] || ((${glibc##*_} > 28)) ||
    "$python" -m zipfile --list "$1" | grep '\.libs/'; then
    echo "$1 must need no more than manylinux_2_28, and hold no library of others" >&2
    return 1
  fi
}

# Runs the packages in a folder on the oldest system of that tag: glibc 2.28 and GCC 7's runtime.
test_on_oldest_system() {
  local prefix=$cache/manylinux_2_28_x86_64 # From scripts/wheels.
  local glibc=$prefix/toolchain/x86_64-conda-linux-gnu/sysroot/lib64
  local oldest=(env "PYTHONPATH=$1" "LD_PRELOAD=$prefix/runtime/lib/libstdc++.so.6"
    "$glibc/ld-linux-x86-64.so.2" --library-path "$glibc:$prefix/runtime/lib")
  "${oldest[@]}" "$1/vmm/bin/vmm" --version
  "${oldest[@]}" "$prefix/toolchain/bin/python" -B tests/packaging/oldest_system.py
}

# Tests both packages as they are installed in a folder. Those tests that need a GPU are skipped.
# Further arguments go to pytest.
test_installed() {
  test_c_library "$1/vmm"
  check_exports "$1/torch_memory_saver_hook_mode_preload.abi3.so" \
    bindings/torch_memory_saver/exported_symbols.txt
  PYTHONPATH=$1 PYTHONDONTWRITEBYTECODE=1 VMM_REAL_DRIVER=$real_driver/cuda-compat \
    "$python" -m pytest --quiet -p no:cacheprovider "${@:2}"
}

# The wheels stay, for later stages.
bindings_from_wheels() {
  local wheels=$VMM_BUILD_DIR/unoptimised-wheels wheel
  rm -rf "$wheels"
  VMM_BACKEND=cuda CUDAARCHS=90 scripts/wheels "$wheels" "${pip_flags[@]}"
  for wheel in "$wheels"/*.whl; do check_wheel "$wheel"; done
  "$python" -m pip install "${pip_flags[@]}" --target "$outside/cuda" "$wheels"/*.whl
  test_on_oldest_system "$outside/cuda"
  test_installed "$outside/cuda"
}

# This one sees only what is committed.
bindings_from_git() {
  CXX=clang++-$llvm VMM_BACKEND=host "$python" -m pip install "${pip_flags[@]}" --target "$outside/host" \
    "git+file://$PWD" "git+file://$PWD#subdirectory=bindings/torch_memory_saver"
  test_installed "$outside/host" -k 'not in_turn' # The sweeps use the host backend in any build.
}

bindings_for_hip() {
  local build=$VMM_BUILD_DIR/bindings-hip
  cmake -B "$build" "${cmake_flags[@]}" "${hip_cmake_flags[@]}" -DVMM_BUILD_C=ON \
    -DVMM_BUILD_TESTS=OFF -DVMM_BUILD_EXAMPLES=OFF -DCMAKE_INSTALL_LIBDIR=lib
  cmake --build "$build" --target vmm_c
  cmake --install "$build" --prefix "$outside/hip" >/dev/null
  test_c_library "$outside/hip/lib" "-Wl,--disable-new-dtags,-rpath,$hip_runtime/lib"
}

bindings_lint() {
  "$python" -m ruff check --no-cache
  "$python" -m ruff format --no-cache --check bindings conanfile.py tests/manual tests/packaging
  "$python" -m mypy --cache-dir "$VMM_BUILD_DIR/mypy"
  { all_sources bindings && find bindings -name '*.[ch]'; } |
    xargs "clang-format-$llvm" --dry-run --Werror

  local tidy=(env "$huge_pages" "clang-tidy-$llvm" --quiet --config-file=.clang-tidy)
  # The first wants functions that glibc lacks, and C has other conventions for the second.
  find bindings -name '*.c' -print0 | xargs -0 --replace={} "${tidy[@]}" \
    --checks=-*.DeprecatedOrUnsafeBufferHandling,-modernize-macro-to-enum {} -- \
    -std=c11 -D_GNU_SOURCE -Ibindings/c/include
  "${tidy[@]}" --header-filter=bindings/ \
    "$(sources host bindings/c | combine bindings.cpp)" -- \
    "${strict_flags[@]}" "${host_flags[@]}" -Ibindings/c/include -DVMM_VERSION=VMM_HEADER_VERSION

  local headers extension
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  for extension in bindings/python/src/{native,tensors,torch}; do
    "${tidy[@]}" --header-filter=bindings/ \
      "$(find "$extension" -name '*.cpp' | sort | combine "python_${extension##*/}.cpp")" -- \
      "${strict_flags[@]}" -Ibindings/c/include -Ibindings/python/src -isystem "$headers" \
      -DPy_LIMITED_API=0x030A0000
  done
}

stage_bindings() {
  local outside first second failed=0
  outside=$(mktemp --directory)

  (
    bindings_from_wheels
    if_full bindings_from_git
  ) &
  first=$!
  (
    bindings_lint
    if_full bindings_for_hip
  ) &
  second=$!
  wait "$first" || failed=1
  wait "$second" || failed=1
  rm -r "$outside"
  return "$failed"
}
