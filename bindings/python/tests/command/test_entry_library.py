"""How the shim gets into a program and its children, and what it exports there."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from programs import CLIENT, COMMAND, MIB, OUT_OF_MEMORY, Machine, needs_command

pytestmark = needs_command

INSTANCE = "MIG-00000000-0000-0000-0000-000000000002"
PRELUDE = """
import os
from ctypes import *
driver = CDLL("libcuda.so.1")
def written_by(function, *arguments):
    function(result := (c_uint64 * 3)(), *arguments)
    return result[0]
def nvml_total(device):
    assert CDLL("libnvidia-ml.so.1").nvmlDeviceGetMemoryInfo(device, info := (c_uint64 * 3)()) == 0
    return info[0] >> 20
def look_up(name, version=12000, flags=0):
    driver.cuGetProcAddress(name.encode(), byref(found := c_void_p()), version, c_uint64(flags))
    return found.value
"""


def python(expression):
    return [sys.executable, "-S", "-c", f"{PRELUDE}\nprint(repr(({expression})))"]


def evaluate(machine, expression, *options):
    return ast.literal_eval(machine.do("run", *options, *python(expression)))


def functions_of(library):
    lines = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return {line.split()[2] for line in lines.splitlines() if line.split()[1] == "T"}


def loaded_libraries(machine):
    """The entry library, and the driver behind it."""
    return machine.do("run", "sh", "-c", 'echo "${LD_PRELOAD##*:}" "$VMM_RUN_DRIVER"').split()


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mock")
    source = Path(__file__).with_name("mock_driver.c")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        flags = ["-std=c11", "-shared", "-fPIC", f"-Wl,-soname,{name}"]
        subprocess.run(["cc", *flags, source, "-o", folder / name], check=True)
    yield {"LD_LIBRARY_PATH": str(folder)}
    with Machine(LD_LIBRARY_PATH=str(folder)) as machine:
        for made in machine.do("run", "--limit=1g", "printenv", "LD_LIBRARY_PATH").split(":")[:2]:
            shutil.rmtree(made)


@pytest.fixture
def nvidia():
    """The variables that lead to NVIDIA's driver, which loads without a GPU too."""
    if folder := os.environ.get("VMM_REAL_DRIVER"):
        return {"LD_LIBRARY_PATH": folder}
    probe = subprocess.run(python("driver.cuGLInit"), capture_output=True)
    if probe.returncode != 0 or "VMM_CUDA_STAND_IN" in os.environ:
        pytest.skip("needs NVIDIA's driver, or its folder in VMM_REAL_DRIVER")
    return {}


def test_the_exports_are_those_of_the_installed_driver(mock):
    with Machine(**mock) as machine:
        entry_library, driver = loaded_libraries(machine)
        assert entry_library != driver
        assert functions_of(entry_library) == functions_of(driver)
        assert evaluate(machine, "hasattr(driver, 'cuMemAlloc_v2')") is False
        call = "written_by(driver.cuFromTheFuture, *map(c_long, range(7)), c_float(7), c_float(8))"
        expected = sum(n * (n + 1) for n in range(9))
        answers = evaluate(machine, f"{call}, driver.cuInit(0), {call}, {call}")
        assert answers == (expected, 0, expected, expected)


def test_a_program_links_against_the_entry_library_and_keeps_its_stack(mock, tmp_path):
    source = "int cuInit(int), cuIsInitialised(void); int main() { return cuInit(0) + 6"
    source += " + cuIsInitialised(); }"
    program = tmp_path / "program"
    with Machine(**mock) as machine:
        folder = Path(loaded_libraries(machine)[0]).parent
        command = ["cc", "-xc", "-", f"-L{folder}", "-lcuda", "-o", program]
        subprocess.run(command, input=source, text=True, check=True)
        assert machine.vmm("run", program).returncode == 7
        assert "rwx" not in machine.do("run", "cat", "/proc/self/maps")


def test_lookups_and_the_drivers_own_calls_reach_the_right_function(mock):
    with Machine(**mock) as machine:
        found = "written_by(CFUNCTYPE(c_int)(look_up('cuDeviceTotalMem')), 0) >> 20"
        own = "written_by(driver.cuOwnTotal) >> 20"
        hidden = "CFUNCTYPE(c_int)(look_up('cuHidden'))()"
        answers = evaluate(machine, f"driver.cuInit(0), {found}, {own}, {hidden}", "--limit=64m")
        assert answers == (0, 64, 1024, 44)


def test_a_new_version_of_a_handled_function_is_forwarded_with_one_warning(mock):
    with Machine(**mock) as machine:
        result = machine.vmm("run", *python("driver.cuMemFree_v9(), driver.cuMemFree_v9()"))
    assert result.stdout == "(43, 43)\n"
    assert result.stderr.count("cuMemFree_v9 is newer than this release") == 1


def test_each_version_that_nvidias_driver_finds_is_the_export_of_the_same_name(nvidia):
    with Machine(**nvidia) as machine:
        entry_library, driver = loaded_libraries(machine)
        names = sorted(functions_of(driver))
        assert "cuGLGetDevices_v2" in names
        assert functions_of(entry_library) == set(names)
        expression = f"""
            [by_address := {{cast(driver[name], c_void_p).value: name for name in {names}}}] and [
                by_address[found]
                for name in {names}
                for version in (2000, 3020, 7000, 11030, 11040, 12000, 12050, 13000, 13020)
                for flags in (1, 2)
                if (found := look_up(name, version, flags))
            ]"""
        plain = subprocess.check_output(python(expression), env=machine.environment, text=True)
        assert {"cuMemAlloc", "cuMemAlloc_v2", "cuMemFreeAsync_ptsz"} < set(ast.literal_eval(plain))
        assert machine.do("run", *python(expression)) == plain


@pytest.mark.parametrize("name", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libasan.so"])
def test_another_malloc_can_be_preloaded(nvidia, name):
    path = subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
    if path == name:
        pytest.skip(f"there is no {name}")
    options = "detect_leaks=0:protect_shadow_gap=0"  # CUDA needs the second.
    with Machine(LD_PRELOAD=path, ASAN_OPTIONS=options, **nvidia) as machine:
        command = python("driver.cuInit(0)")
        plain = subprocess.check_output(command, env=machine.environment, text=True)
        assert machine.do("run", *command) == plain


def test_a_program_that_is_built_with_address_sanitizer_runs(nvidia, tmp_path):
    source = '#include <stdio.h>\nint cuInit(int); int main() { printf("%d", cuInit(0)); }'
    program = tmp_path / "program"
    with Machine(ASAN_OPTIONS="detect_leaks=0:protect_shadow_gap=0", **nvidia) as machine:
        driver = loaded_libraries(machine)[1]
        command = ["cc", "-fsanitize=address", "-xc", "-", "-xnone", driver, "-o", program]
        if subprocess.run(command, input=source, text=True).returncode != 0:
            pytest.skip("the compiler has no AddressSanitizer")
        plain = subprocess.check_output([program], env=machine.environment, text=True)
        assert machine.do("run", program) == plain


def test_the_users_preloaded_libraries_stay_first_but_the_driver_does_not(mock):
    driver = f"{mock['LD_LIBRARY_PATH']}/libcuda.so.1"
    with Machine(**mock) as machine:
        nested = ["env", f"LD_PRELOAD={driver} libm.so.6", COMMAND, "run", COMMAND, "run"]
        preloaded = machine.do("run", *nested, "printenv", "LD_PRELOAD").strip().split(":")
        assert preloaded == ["libm.so.6", loaded_libraries(machine)[0]]


def test_a_run_inside_another_finds_the_real_libraries_without_its_variables(mock):
    inner = 'exec env -i LD_LIBRARY_PATH="$LD_LIBRARY_PATH" VMM_RUN_DIRECTORY="$VMM_RUN_DIRECTORY"'
    total = "nvml_total(0), driver.cuInit(0), written_by(driver.cuDeviceTotalMem_v2, 0) >> 20"
    with Machine(**mock) as machine:
        options = ["--limit=32m", "sh", "-c", f'{inner} "$@"', "sh", COMMAND, "run", "--limit=64m"]
        assert evaluate(machine, total, *options) == (64, 0, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("kept", ["LD_LIBRARY_PATH", "LD_PRELOAD"])
def test_a_child_with_few_variables_is_still_part_of_the_program(kept):
    names = [kept, *(name for name in os.environ if name.startswith(("VMM_CUDA_", "CUDA_")))]
    few = " ".join(f'{name}="${name}"' for name in names)
    client = [sys.executable, "-S", CLIENT]
    with Machine() as machine:
        options = ["--name=a", "--limit=64m", "sh", "-c", f'env -i {few} "$@"; exit', "sh"]
        child = machine.spawn(COMMAND, "run", *options, *client)
        assert child("read(address := allocate(40 * MIB, 5), MIB)") == [5]
        assert child("allocate(40 * MIB)") == OUT_OF_MEMORY
        machine.do("sleep", "a")
        assert child("read(address, MIB)") == [5]
        child.stdin.close()
        assert child.wait() == 0


def test_a_child_runs_when_no_ancestor_has_the_variables(mock):
    few = 'exec env -i LD_PRELOAD="$LD_PRELOAD" VMM_RUN_DIRECTORY="$VMM_RUN_DIRECTORY" "$@"'
    with Machine(**mock) as machine:
        assert evaluate(machine, "driver.cuInit(0)", "sh", "-c", few, "sh") == 0


def test_children_keep_the_limit_after_the_registry_is_removed(mock):
    total = "nvml_total(0), driver.cuInit(0), written_by(driver.cuDeviceTotalMem_v2, 0) >> 20"
    script = 'rm -r "$VMM_RUN_DIRECTORY" && "$@"'
    with Machine(**mock) as machine:
        assert evaluate(machine, total, "--limit=64m", "sh", "-c", script, "sh") == (64, 0, 64)


def test_directories_that_are_mounted_noexec_are_passed_over(mock):
    """In a mount namespace of its own, each directory is mounted over itself."""
    mount = (
        "for d in $NOEXEC; do mount --bind $d $d && mount -o remount,bind,noexec $d || exit; done"
    )
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount}; "$@"', "sh"]

    def run_with_noexec(*folders):
        for folder in folders:
            Path(folder).mkdir(mode=0o700, exist_ok=True)
        environment = machine.environment | {"NOEXEC": " ".join(map(str, folders))}
        command = [*private, COMMAND, "run", *python("driver.cuInit(0), os.getenv('LD_PRELOAD')")]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with Machine(**mock) as machine:
        can_mount = shutil.which("unshare") and run_with_noexec(machine.registry).returncode == 0
        if os.geteuid() != 0 or not can_mount:
            pytest.skip("needs root, and a mount namespace")
        folders = ["/var/tmp/vmm-run-0", "/tmp/vmm-run-0", machine.registry]
        for count, folder in enumerate(folders):
            result, library = ast.literal_eval(run_with_noexec(*folders[:count]).stdout)
            assert (result, Path(library).parent.parent) == (0, Path(folder))
        refused = run_with_noexec(*folders)
        assert (refused.returncode, refused.stderr.count("is mounted noexec")) == (1, 3)


def test_a_damaged_entry_library_is_written_again(mock):
    with Machine(**mock) as machine:
        Path(loaded_libraries(machine)[0]).write_bytes(b"")
        assert evaluate(machine, "driver.cuInit(0)") == 0


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [32, 16, 1024]),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [16, 32, 1024]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, [1024, 16, 1024]),
        ({"CUDA_VISIBLE_DEVICES": INSTANCE}, [1024, 1024, 16]),
        ({"CUDA_DEVICE_MEMORY_LIMIT_0": "0", "CUDA_DEVICE_MEMORY_LIMIT": "48m"}, [32, 48, 1024]),
    ],
)
def test_nvml_shows_each_limit_on_the_device_that_has_it(mock, variables, expected):
    limits = {"CUDA_DEVICE_MEMORY_LIMIT_0": "16m", "CUDA_DEVICE_MEMORY_LIMIT_1": "32m"}
    totals = "[nvml_total(device) for device in range(3)]"
    with Machine(**mock | limits | variables) as machine:
        answers = evaluate(
            machine, f"{totals}, driver.cuIsInitialised(), driver.cuInit(0), {totals}"
        )
        assert answers == (expected, 0, 0, expected)


def test_nvml_follows_the_visible_devices_until_cuda_starts(mock):
    def after_showing(devices):
        return f"os.putenv('CUDA_VISIBLE_DEVICES', '{devices}') or nvml_total(1)"

    steps = [after_showing(""), after_showing("1"), after_showing("0"), "driver.cuInit(0)"]
    with Machine(**mock) as machine:
        answers = evaluate(machine, ", ".join([*steps, after_showing("1")]), "--limit=64m")
        assert answers == (1024, 1024, 64, 0, 64)


@pytest.mark.gpu
def test_a_limit_of_zero_for_one_device_leaves_it_the_general_one():
    with Machine(CUDA_DEVICE_MEMORY_LIMIT="64m", CUDA_DEVICE_MEMORY_LIMIT_0="0") as machine:
        assert machine.start("a")("memory_info()[1]") == 64 * MIB
