"""The preload library, on the host backend and a stand-in for each vendor's runtime."""

import contextlib
import ctypes
import os
import re
import subprocess
import threading
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

import vmm
from torch_memory_saver import _requirement, configure_subprocess, torch_memory_saver, utils
from torch_memory_saver._binary import BinaryWrapper
from vmm._errors import check

MIB = 1 << 20
INVALID_VALUE, OUT_OF_MEMORY, ILLEGAL_STATE = 1, 2, 401

STAND_IN = """
#include <stdlib.h>
int live;
int NAMEMalloc(void** data, size_t size) { *data = malloc(size); ++live; return 0; }
int NAMEFree(void* data) { free(data); --live; return 0; }
int NAMEGetDevice(int* device) { *device = 0; return 0; }
"""


def load_runtime(folder, vendor="cuda", mode=ctypes.RTLD_GLOBAL):
    path = folder / {"cuda": "libcudart.so", "hip": "libamdhip64.so"}[vendor]
    source = STAND_IN.replace("NAME", vendor).encode()
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, check=True)
    return ctypes.CDLL(path, mode)


def start(folder, vendor="cuda", mode=ctypes.RTLD_GLOBAL):
    runtime = load_runtime(folder, vendor, mode)
    binary = BinaryWrapper()

    def malloc(size, value=None, expect=0):
        data = ctypes.c_void_p()
        function = getattr(binary.cdll, f"{vendor}Malloc")
        assert function(ctypes.byref(data), ctypes.c_size_t(size)) == expect
        if value is not None:
            ctypes.memset(data, value, size)
        return data

    @contextlib.contextmanager
    def region(current_tag=b"default", enable_cpu_backup=False, enable_disk_backup=False):
        settings = binary.settings(current_tag.decode(), enable_cpu_backup, enable_disk_backup)
        settings = ctypes.create_string_buffer(settings)
        binary.cdll.tms_vmm_exchange_settings(settings)
        yield
        binary.cdll.tms_vmm_exchange_settings(settings)

    return SimpleNamespace(
        arena=vmm.Arena.of_process(backend="host"),
        cdll=binary.cdll,
        region=region,
        malloc=malloc,
        free=getattr(binary.cdll, f"{vendor}Free"),
        passed_on=ctypes.c_int.in_dll(runtime, "live"),
    )


@pytest.mark.parametrize("variant", ["", "_cu12", "_cu13"])
def test_the_library_loads_into_any_program(variant):
    path = utils.get_binary_path_from_package(utils.PRELOAD_STEM + variant)
    environment = {"LD_PRELOAD": str(path), "TMS_INIT_ENABLE": "1"}
    done = subprocess.run(["/bin/true"], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"TMS_INIT_ENABLE_DISK_BACKUP" in path.read_bytes()
    needed = re.findall(rb"NEEDED.*\[(.*?)\.so", subprocess.check_output(["readelf", "-d", path]))
    assert {name for name in needed if not name.startswith(b"ld-")} - {b"libdl", b"libpthread"} == {
        b"libc"
    }


@pytest.mark.parametrize("before", [None, "other.so"])
def test_configure_subprocess_restores_the_variable(monkeypatch, before):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    if before:
        monkeypatch.setenv("LD_PRELOAD", before)
    with configure_subprocess():
        first, *rest = os.environ["LD_PRELOAD"].split(":")
    assert first.endswith("torch_memory_saver_hook_mode_preload.abi3.so")
    assert rest == ([before] if before else [])
    assert os.environ.get("LD_PRELOAD") == before


@pytest.mark.parametrize(
    "arguments",
    [
        {"cpu_backup_backend": "mmap"},
        {"enable_cpu_backup": True, "cpu_backup_backend": "tape"},
        {"enable_cpu_backup": True, "enable_disk_backup": True},
    ],
)
def test_contradictory_arguments_raise(arguments):
    with pytest.raises(ValueError, match="backup"), torch_memory_saver.region(**arguments):
        pass


@pytest.mark.preload
def test_without_a_runtime_calls_fail_and_pauses_do_nothing():
    process = ctypes.CDLL(None)
    if not hasattr(process, "cudaGetDevice"):
        assert process.cudaMalloc(ctypes.byref(ctypes.c_void_p()), 8) != 0
    assert process.tms_pause(None) == process.tms_resume(b"unused") == 0


@pytest.mark.preload
@pytest.mark.parametrize(("vendor", "mode"), [("cuda", os.RTLD_GLOBAL), ("hip", os.RTLD_LOCAL)])
def test_only_calls_inside_a_region_are_taken(tmp_path, vendor, mode):
    p = start(tmp_path, vendor, mode)
    outside = p.malloc(MIB)
    with p.region():
        inside = p.malloc(4 * MIB)
        thread = threading.Thread(target=p.malloc, args=(MIB,))
        thread.start()
        thread.join()
        assert p.free(outside) == 0
    assert (p.passed_on.value, p.arena.stats().live_bytes) == (1, 4 * MIB)
    assert p.cdll.tms_pause(b"") == p.cdll.tms_pause(None) == p.free(inside) == 0
    assert (p.passed_on.value, p.arena.stats().live_bytes) == (1, 0)


@pytest.mark.preload
def test_one_tag_holds_every_kind_of_backup(tmp_path):
    p = start(tmp_path)
    p.cdll.tms_set_disk_backup_dir(bytes(tmp_path / "made" / "later"))
    with p.region(current_tag=b"a"):
        discarded = p.malloc(2 * MIB, 1)
    with p.region(current_tag=b"a", enable_cpu_backup=True):
        on_host = p.malloc(2 * MIB, 2)
    with p.region(current_tag=b"a", enable_disk_backup=True):
        on_disk = p.malloc(2 * MIB, 3)
    with p.region(current_tag=b"b"):
        p.malloc(2 * MIB)
    assert not p.cdll.tms_get_cpu_backup_pointer(on_host, 8)
    assert p.cdll.tms_pause(b"a") == 0
    stats = p.arena.stats()
    assert (stats.resident_bytes, stats.backup_bytes, stats.disk_bytes) == (2 * MIB,) * 3
    assert p.cdll.tms_get_cpu_backup_pointer(on_host.value + 5, 8)[7] == 2
    assert not p.cdll.tms_get_cpu_backup_pointer(discarded, 8)
    with p.region(current_tag=b"a"):
        p.malloc(MIB, expect=ILLEGAL_STATE)
    p.cdll.tms_set_retain_cpu_backup(True)
    assert p.cdll.tms_resume(b"a") == 0
    assert ctypes.string_at(on_host, 1) + ctypes.string_at(on_disk, 1) == b"\2\3"
    assert p.arena.stats().backup_bytes == 2 * MIB


@pytest.mark.preload
def test_the_margin_refuses_allocations_but_no_resume(tmp_path):
    p = start(tmp_path)
    with p.region():
        p.malloc(2 * MIB)
        p.cdll.set_memory_margin_bytes(p.arena.device.memory_info().total)
        p.malloc(2 * MIB, expect=OUT_OF_MEMORY)
    assert p.cdll.tms_pause(None) == p.cdll.tms_resume(None) == 0


@pytest.mark.preload
@pytest.mark.isolated(
    TMS_INIT_ENABLE="yes\r", TMS_INIT_ENABLE_CPU_BACKUP="ON", VMM_DETECT_AND_PACK="1"
)
def test_the_environment_makes_a_whole_process_pausable_and_packed(tmp_path):
    p = start(tmp_path)
    data = p.malloc(8 * MIB, 4)
    assert p.cdll.tms_pause(None) == 0
    assert p.arena.stats().backup_bytes < MIB
    p.malloc(MIB, 5)
    assert p.passed_on.value == 1
    assert p.cdll.tms_resume(None) == 0
    assert ctypes.string_at(data, 8 * MIB) == b"\4" * 8 * MIB


@pytest.mark.preload
@pytest.mark.isolated(VMM_RENEW_ADDRESSES="1")
def test_renewing_addresses_accepts_an_arena_that_is_open(tmp_path):
    p = start(tmp_path)
    with p.region():
        p.malloc(2 * MIB)
    assert p.arena.stats().live_bytes == 2 * MIB


@pytest.mark.isolated
@pytest.mark.parametrize("value", ["maybe", "1 0", "falsehood"])
def test_a_flag_that_means_nothing_raises(monkeypatch, value):
    monkeypatch.setenv("TMS_INIT_ENABLE", value)
    with pytest.raises(ValueError, match="TMS_INIT_ENABLE"):
        BinaryWrapper()


@pytest.mark.preload
@pytest.mark.isolated(TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="enabled")
def test_a_flag_that_means_nothing_refuses_memory_rather_than_discard_it(tmp_path):
    load_runtime(tmp_path)
    vmm.Arena.of_process(backend="host")
    assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), 8) == INVALID_VALUE


@pytest.mark.preload
@pytest.mark.parametrize("given", ["backups", "~/backups"])
@pytest.mark.parametrize("by", ["variable", "C"])
def test_the_directory_is_resolved_when_it_is_given(tmp_path, monkeypatch, given, by):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", given if by == "variable" else "")
    p = start(tmp_path)
    if by == "C":
        p.cdll.tms_set_disk_backup_dir(given.encode())
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with p.region(enable_disk_backup=True):
        p.malloc(2 * MIB)
    assert p.cdll.tms_pause(None) == 0
    assert ((tmp_path / "backups").is_dir(), os.listdir()) == (True, [])


@pytest.mark.preload
def test_a_directory_that_is_given_after_the_allocation_is_made_by_the_pause(tmp_path):
    p = start(tmp_path)
    p.cdll.tms_set_disk_backup_dir(bytes(tmp_path / "first"))
    with p.region(enable_disk_backup=True):
        data = p.malloc(2 * MIB, 1)
    p.cdll.tms_set_disk_backup_dir(bytes(tmp_path / "second"))
    assert p.cdll.tms_pause(None) == p.cdll.tms_resume(None) == 0
    assert ((tmp_path / "second").is_dir(), ctypes.string_at(data, 1)) == (True, b"\1")


@pytest.mark.preload
@pytest.mark.isolated(TMS_DISK_BACKUP_DIR="/dev/null/backups")
def test_a_directory_that_cannot_be_made_refuses_the_allocation_and_not_the_pause(tmp_path):
    p = start(tmp_path)
    with p.region(enable_disk_backup=True):
        p.malloc(2 * MIB, expect=INVALID_VALUE)


@pytest.mark.isolated
def test_a_libvmm_of_another_release_is_refused(tmp_path):
    bindings, path = Path(__file__).parents[2], tmp_path / "other_release.so"
    source = """
        #include <vmm.h>
        #undef VMM_HEADER_VERSION
        #define VMM_HEADER_VERSION "0.0.1"
        #include "torch_memory_saver/src/preload.c"
    """
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{bindings}", f"-I{bindings}/c/include"]
    subprocess.run(
        ["cc", *flags, "-xc", "-", "-ldl", "-o", path], input=source.encode(), check=True
    )
    vmm.built_backend()  # Loads libvmm.
    settings, name = BinaryWrapper().settings("a"), ctypes.c_char_p()
    with pytest.raises(vmm.Unavailable, match=r"release 0\.0\.1"):
        check(ctypes.CDLL(path).tms_vmm_open_part(settings, 0, ctypes.byref(name)))


@pytest.mark.parametrize("installed", [None, "0.0.1"])
def test_the_import_says_which_vmm_is_missing(monkeypatch, installed):
    def version(name):
        if name == "gpu-vmm" and installed is None:
            raise metadata.PackageNotFoundError(name)
        return installed if name == "gpu-vmm" else "7.0"

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(ImportError, match=f"needs gpu-vmm 7.0, and {installed or 'none'} is"):
        _requirement.check_for_vmm()
