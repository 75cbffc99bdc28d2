# The tools that CI needs beyond g++, CMake, the CUDA toolkit and micromamba, on Debian 12.
# shellcheck shell=bash disable=SC2034 # The variables are for stages.sh.

llvm=19
cache=${XDG_CACHE_HOME:-$HOME/.cache}/vmm

# conda-forge's HIP runtime has no headers, and Debian's are too old. Triton ships current ones.
triton=$cache/triton-3.6.0
hip_runtime=$cache/hip-runtime-amd-6.3.3

cccl=$cache/cccl-3.2
catch2=$cache/catch2-3.6.0 # For clang-tidy. A build gets its own.

# The command must know every function in the newest CUDA headers. Its tests load a real driver.
newest_cuda_version=13.5.76
newest_cuda=$cache/cuda-headers-$newest_cuda_version
real_driver=$cache/cuda-compat-595.45.04

tools=$cache/python/bin
python=$tools/python
python_tools=(auditwheel==6.8.2 conan==2.36.0 mypy==2.5.0 numpy==2.4.6 pytest==9.2.0 ruff==0.17.8)

# Creates the conda environment `prefix`, unless an earlier run finished doing so.
install_conda() {
  local prefix=$1
  shift
  [[ -e $prefix/.complete ]] && return
  micromamba create --yes --quiet --channel conda-forge --prefix "$prefix" "$@"
  touch "$prefix/.complete"
}

install_tools() {
  local packages=("clang-$llvm" "clang-format-$llvm" "clang-tidy-$llvm" "libclang-rt-$llvm-dev"
    "llvm-$llvm" gdb procps libjemalloc2 libtcmalloc-minimal4 ninja-build shellcheck)
  if ! dpkg --status "${packages[@]}" &>/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}"
  fi
  install_conda "$catch2" --no-deps catch2=3.6.0
  install_conda "$cccl" --no-deps cccl=3.2
  install_conda "$hip_runtime" hip-runtime-amd=6.3.3
  install_conda "$triton" --no-deps triton=3.6.0
  install_conda "$real_driver" --no-deps cuda-compat-impl=595.45.04
  if [[ ! -e $newest_cuda/.complete ]]; then
    python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
      --target "$newest_cuda" nvidia-cuda-{runtime,profiler-api}=="$newest_cuda_version"
    touch "$newest_cuda/.complete"
  fi
  [[ -x $python ]] || python3 -m venv "$cache/python"
  "$python" -m pip --quiet --disable-pip-version-check install "${python_tools[@]}"
  ln -sfn "$triton"/lib/python3*/site-packages/triton/backends/amd/include "$triton/hip-include"
}
