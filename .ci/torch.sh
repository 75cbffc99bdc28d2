# The stages that run PyTorch on the CUDA stand-in.
# shellcheck shell=bash disable=SC2154 # Variables come from tools.sh.

# Without the wheels of the bindings stage, the script builds the packages itself.
test_torch() {
  local wheels=$VMM_BUILD_DIR/wheels
  compgen -G "$wheels/*.whl" >/dev/null || wheels=
  VMM_PACKAGES=$wheels scripts/test-torch "$@"
}

stage_manual() { PATH=$PATH:$tools test_torch 2.11 --python tests/manual/run.py; }

# The walks take most of the time, so the two releases share out their seeds. Only 2.11 has the
# model libraries.
stage_torch() {
  local models="openai/whisper-tiny sentence-transformers/all-MiniLM-L6-v2 timm/resnet18.a1_in1k"
  VMM_WALK_SEEDS=1,4 VMM_HUB_MODELS=$models test_torch 2.11 -- --numprocesses="$(nproc)"
  local without_pytorch=(bindings/python/tests/command/test_{backing_off,constructors,differential}.py
    bindings/python/tests/command/test_{entry_library,objects,registry,signals_and_exit}.py
    bindings/python/tests/command/test_{pools,several_devices,sharing}.py
    bindings/python/tests/command/test_{hand_overs,sleep,stand_in_driver,turns_*}.py
    bindings/python/tests/command/test_{containers,nvml,recipes,steering,watching}.py)
  VMM_WALK_SEEDS=2,3 test_torch newest -- --numprocesses="$(nproc)" \
    "${without_pytorch[@]/#/--ignore=}"
}
