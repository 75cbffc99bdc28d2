# The stage that runs PyTorch on the CUDA stand-in.
# shellcheck shell=bash

# Without the wheels of the bindings stage, the script builds the packages itself.
stage_torch() {
  local wheels=$VMM_BUILD_DIR/wheels
  compgen -G "$wheels/*.whl" >/dev/null || wheels=
  VMM_PACKAGES=$wheels scripts/test-torch -- --numprocesses="$(nproc)"
}
