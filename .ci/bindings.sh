# The stage for bindings/. It uses the variables and functions of stages.sh.
# shellcheck shell=bash disable=SC2154

python_tools=(mypy==2.5.0 numpy==2.4.6 pytest==9.2.0 ruff==0.17.8)

# Runs pip unoptimised, since compiling the library is most of this stage's time.
pip_build() {
  "$python" -m pip --quiet --disable-pip-version-check "$@" --no-deps \
    --config-settings=cmake.build-type=Debug \
    --config-settings=cmake.define.CMAKE_CXX_FLAGS_DEBUG=-O0 \
    --config-settings=cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
}

# Fails unless a library exports just the symbols that a file lists.
check_exports() {
  nm --dynamic --defined-only --just-symbols "$1" | LC_ALL=C sort | diff --unified "$2" -
}

# Checks the libvmm.so in a folder from plain C. Further arguments go to the linker.
test_c_library() {
  local folder=$1
  shift
  check_exports "$folder/libvmm.so" bindings/c/exported_symbols.txt
  if readelf --dynamic "$folder/libvmm.so" | grep 'NEEDED.*libcuda'; then
    echo "$folder/libvmm.so must not link the above" >&2
    return 1
  fi
  local flags=(-Wall -Wextra -Wpedantic -Wconversion -Werror -Ibindings/c/include
    "-L$folder" "-Wl,-rpath,$folder" -lvmm "$@")
  cc -std=c99 bindings/c/tests/test_vmm.c "${flags[@]}" -o "$folder/test_vmm"
  "$folder/test_vmm"
  cc -std=c11 bindings/c/tests/compatibility.c "${flags[@]}" -o "$folder/compatibility"
  "$folder/compatibility"
}

# Tests both packages as they are installed in a folder. Those tests that need a GPU are skipped.
test_installed() {
  test_c_library "$1/vmm"
  check_exports "$1/torch_memory_saver_hook_mode_preload.abi3.so" \
    bindings/torch_memory_saver/exported_symbols.txt
  PYTHONPATH=$1 PYTHONDONTWRITEBYTECODE=1 "$python" -m pytest --quiet -p no:cacheprovider
}

bindings_from_wheels() {
  VMM_BACKEND=cuda CUDAARCHS=90 pip_build wheel --wheel-dir "$outside/wheels" \
    . bindings/torch_memory_saver
  pip_build install --target "$outside/cuda" "$outside"/wheels/*.whl
  test_installed "$outside/cuda"
}

# This one sees only what is committed.
bindings_from_git() {
  VMM_BACKEND=host pip_build install --target "$outside/host" \
    "git+file://$PWD" "git+file://$PWD#subdirectory=bindings/torch_memory_saver"
  test_installed "$outside/host"
}

bindings_for_hip() {
  local build=$VMM_BUILD_DIR/bindings-hip
  cmake -B "$build" "${cmake_flags[@]}" "${hip_cmake_flags[@]}" -DVMM_BUILD_C=ON \
    -DVMM_BUILD_TESTS=OFF -DVMM_BUILD_EXAMPLES=OFF
  cmake --build "$build" --target vmm_c
  test_c_library "$build/bindings/c" "-Wl,--disable-new-dtags,-rpath,$hip_runtime/lib"
}

bindings_lint() {
  "$python" -m ruff check --no-cache
  "$python" -m ruff format --no-cache --check bindings
  "$python" -m mypy --cache-dir "$VMM_BUILD_DIR/mypy"
  { all_sources bindings && find bindings -name '*.[ch]'; } |
    xargs "clang-format-$llvm" --dry-run --Werror

  local tidy=("clang-tidy-$llvm" --quiet --config-file=.clang-tidy)
  # The first wants functions that glibc lacks, and C has other conventions for the second.
  find bindings -name '*.c' -print0 | xargs -0 --replace={} "${tidy[@]}" \
    --checks=-*.DeprecatedOrUnsafeBufferHandling,-modernize-macro-to-enum {} -- \
    -std=c11 -D_GNU_SOURCE -Ibindings/c/include
  "${tidy[@]}" --header-filter=bindings/ \
    "$(sources host bindings | combine bindings.cpp)" -- \
    "${strict_flags[@]}" "${host_flags[@]}" -Ibindings/c/include '-DVMM_VERSION=""'
}

stage_bindings() {
  local python=$cache/python/bin/python outside first second failed=0
  [[ -x $python ]] || python3 -m venv "$cache/python"
  "$python" -m pip --quiet --disable-pip-version-check install "${python_tools[@]}"
  outside=$(mktemp --directory)

  (
    bindings_from_wheels
    bindings_from_git
  ) &
  first=$!
  (
    bindings_lint
    bindings_for_hip
  ) &
  second=$!
  wait "$first" || failed=1
  wait "$second" || failed=1
  rm -r "$outside"
  return "$failed"
}
