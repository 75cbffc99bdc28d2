# The stage that runs PyTorch on the CUDA stand-in.
# shellcheck shell=bash

# Without the wheels of the bindings stage, the script builds the packages itself. The walks take
# most of the time, so the two releases share out their seeds. Only 2.11 has the model libraries.
stage_torch() {
  local wheels=$VMM_BUILD_DIR/wheels
  compgen -G "$wheels/*.whl" >/dev/null || wheels=
  local models="openai/whisper-tiny sentence-transformers/all-MiniLM-L6-v2 timm/resnet18.a1_in1k"
  VMM_PACKAGES=$wheels VMM_WALK_SEEDS=1,4 VMM_HUB_MODELS=$models \
    scripts/test-torch 2.11 -- --numprocesses="$(nproc)"
  local without_pytorch=(bindings/python/tests/command/test_{backing_off,constructors,differential}.py
    bindings/python/tests/command/test_{entry_library,objects,registry,signals_and_exit}.py
    bindings/python/tests/command/test_{sleep,stand_in_driver,turns}.py
    bindings/python/tests/command/test_{containers,nvml,recipes,steering,watching}.py)
  VMM_PACKAGES=$wheels VMM_WALK_SEEDS=2,3 scripts/test-torch newest -- --numprocesses="$(nproc)" \
    "${without_pytorch[@]/#/--ignore=}"
}
