# The stage that runs PyTorch on the CUDA stand-in.
# shellcheck shell=bash

# Without the wheels of the bindings stage, the script builds the packages itself. The walks take
# most of the time, so the two releases share out their seeds.
stage_torch() {
  local wheels=$VMM_BUILD_DIR/wheels
  compgen -G "$wheels/*.whl" >/dev/null || wheels=
  VMM_PACKAGES=$wheels VMM_WALK_SEEDS=1,4 scripts/test-torch 2.11 -- --numprocesses="$(nproc)"
  VMM_PACKAGES=$wheels VMM_WALK_SEEDS=2,3 scripts/test-torch newest -- --numprocesses="$(nproc)" \
    --ignore=bindings/python/tests/command/test_{sleep,turns}.py # These do not use PyTorch.
}
