# The stages that check HIP without an AMD GPU, and the fuzzers. stages.sh sources this.
# shellcheck shell=bash disable=SC2154 # Variables come from tools.sh and stages.sh.

rocm_device_libs=$cache/rocm-device-libs-6.4.3 # Bitcode that Clang 19 can read.
oldest_cuda=$cache/cuda-12.0

install_hip_tools() {
  if ! dpkg --status "lld-$llvm" &>/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "lld-$llvm"
  fi
  install_conda "$rocm_device_libs" --no-deps rocm-device-libs=6.4.3
  install_conda "$oldest_cuda" --no-deps cuda-cudart-dev_linux-64=12.0 cuda-driver-dev_linux-64=12.0
}

# The CUDA backend, against the oldest headers that it supports and no others.
check_oldest_cuda() {
  g++ "${strict_flags[@]}" -DVMM_BACKEND_CUDA -isystem "$oldest_cuda/targets/x86_64-linux/include" \
    -fsyntax-only -x c++ - <<<'
      #include <vmm/vmm.hpp>
      static_assert(CUDA_VERSION == 12000);
      template class vmm::PausableArena<vmm::Cuda>;'
}

# One build, with kernels for a 64-wide and a 32-wide GPU. It runs on the real runtime, which finds
# no device, and on the stand-in under each profile. Without --full only one profile has the suite.
stage_hip() {
  install_hip_tools
  check_oldest_cuda

  local build=$VMM_BUILD_DIR/hip
  local kernel_flags=(--offload-arch=gfx942 --offload-arch=gfx1100 -Werror --hip-version=7.1.0
    "--rocm-path=$(dirname "$(realpath "$triton/hip-include")")"
    "--rocm-device-lib-path=$rocm_device_libs/lib/amdgcn/bitcode")
  cmake --preset debug -B "$build" "${cmake_flags[@]}" "${hip_cmake_flags[@]}" \
    -DCMAKE_CXX_FLAGS_DEBUG=-O0 -DVMM_BUILD_C=ON \
    "-DCMAKE_CXX_COMPILER=clang++-$llvm" "-DVMM_HIP_COMPILER=clang++-$llvm" \
    "-DVMM_HIP_FLAGS=$(IFS=';' && echo "${kernel_flags[*]}")"
  cmake --build "$build" --parallel "$(nproc)" \
    --target vmm_tests_hip vmm_tests_c_serving vmm_tests_c_vmm vmm_tests_preloaded \
    ${full:+sleep_and_wake}
  local left_out=(--exclude-regex '/(6\.4|7\.14)/suite')
  [[ -z $full ]] || left_out=()
  ctest --test-dir "$build" --label-regex 'hip|stand-in' --parallel "$(nproc)" \
    --output-on-failure --no-tests=error "${left_out[@]}"
}

stage_fuzz() { CXX=clang++-$llvm tests/fuzz/run 4 -seed=1; }
