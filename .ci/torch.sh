# The stages that run PyTorch on the CUDA stand-in.
# shellcheck shell=bash disable=SC2154 # Variables come from tools.sh.

# Without the wheels of the bindings stage, the script builds the packages itself.
test_torch() {
  local wheels=$VMM_BUILD_DIR/unoptimised-wheels
  compgen -G "$wheels/*.whl" >/dev/null || wheels=
  VMM_PACKAGES=$wheels scripts/test-torch "$@"
}

stage_manual() { CXX=$quick_cxx PATH=$PATH:$tools test_torch 2.11 --python tests/manual/run.py; }

# The two releases share out the seeds of the walks. Only 2.11 has the model libraries. Without
# --full, the newest runs only the tests that depend most on PyTorch's private parts.
stage_torch() {
  local tests=bindings/python/tests
  local old_seeds=1 new_seeds=2
  local on_newest=("$tests"/torch/test_{graph_guards,guards,internals,stream_weights_guards}.py
    "$tests/torch/test_walk.py::test_a_mistake_gives_the_right_bytes_or_a_clean_error")
  if [[ -n $full ]]; then
    old_seeds=1,4 new_seeds=2,3
    local without_pytorch=("$tests"/command/test_{backing_off,constructors,differential}.py
      "$tests"/command/test_{entry_library,objects,registry,signals_and_exit}.py
      "$tests"/command/test_{pools,several_devices,sharing}.py
      "$tests"/command/test_{hand_overs,sleep,stand_in_driver,turns_*}.py
      "$tests"/command/test_{containers,nvml,recipes,steering,watching}.py)
    on_newest=("${without_pytorch[@]/#/--ignore=}")
  fi
  local models="openai/whisper-tiny sentence-transformers/all-MiniLM-L6-v2 timm/resnet18.a1_in1k"
  VMM_WALK_SEEDS=$old_seeds VMM_HUB_MODELS=$models test_torch 2.11 -- --numprocesses="$(nproc)"
  VMM_WALK_SEEDS=$new_seeds test_torch newest -- --numprocesses="$(nproc)" "${on_newest[@]}"
}
