"""Runs marked tests in processes of their own, since a fault spoils a whole process."""

import contextlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest
from fork_server import ForkServer

import vmm

# In a test's own process, this names the file that takes the reason for a skip.
INSIDE = "VMM_TEST_IS_ISOLATED"
ON_STAND_IN = "VMM_CUDA_STAND_IN" in os.environ
MAX_SERVERS = 4
MAX_OUTPUT_LINES = 250
DEFAULT_SECONDS = 180

# Without PyTorch, `import torch` would find the folder of tests with that name.
if getattr(importlib.util.find_spec("torch"), "origin", None) is None:
    sys.modules["torch"] = None
sys.path.append(str(Path(__file__).parent / "python/tests/torch"))

servers = {}  # By environment and modules. The last was used last.


@pytest.fixture
def arena():
    return vmm.Arena(backend="host")


@pytest.fixture
def new_errors(capfd):
    """Returns what was written to standard error since the last call, by any process.

    `capfd.readouterr` empties the file, and so loses what another process writes meanwhile.
    """
    offset = 0

    def read():
        nonlocal offset
        data = os.pread(2, os.fstat(2).st_size, offset)
        offset += len(data)
        return data.decode()

    return read


def pytest_configure(config):
    for marker in [
        "kernels: needs kernels that compute, and is skipped on the CUDA stand-in",
        "stand_in: needs the CUDA stand-in, and is skipped elsewhere",
        "fills_device: takes or counts all of a GPU's memory, so nothing may run beside it there",
        f"time_limit(seconds): for an isolated test that may need more than {DEFAULT_SECONDS}",
    ]:
        config.addinivalue_line("markers", marker)


def pytest_unconfigure():
    while servers:
        servers.popitem()[1].close()


def pytest_itemcollected(item):
    if item.get_closest_marker("kernels") or item.get_closest_marker("stand_in"):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and ON_STAND_IN:
        pytest.skip("the CUDA stand-in runs no kernels")
    if item.get_closest_marker("stand_in") and not ON_STAND_IN:
        pytest.skip("needs the CUDA stand-in")
    if INSIDE not in os.environ and item.get_closest_marker("gpu") and vmm.gpu_count() == 0:
        (pytest.fail if os.environ.get("VMM_REQUIRE_GPU") else pytest.skip)("no device")


def pytest_runtest_logreport(report):
    if report.skipped and INSIDE in os.environ:
        Path(os.environ[INSIDE]).write_text(report.longrepr[2].removeprefix("Skipped: "))


def server_for(item, variables):
    """A server whose children start with `variables`, or can set them in time."""
    preloading = contextlib.nullcontext()
    read_after_fork = ("VMM_", "TMS_")
    if item.get_closest_marker("preload"):
        from torch_memory_saver import configure_subprocess

        preloading = configure_subprocess()
        read_after_fork = ("VMM_CUDA_STAND_IN_", "VMM_WALK_")
    with preloading:
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment |= {k: v for k, v in variables.items() if not k.startswith(read_after_fork)}
    del environment["PYTEST_CURRENT_TEST"]
    modules = ("torch",) if item.get_closest_marker("gpu") else ()

    key = (frozenset(environment.items()), modules)
    server = servers.pop(key, None)
    servers[key] = server if server and server.is_running() else ForkServer(environment, modules)
    if len(servers) > MAX_SERVERS:
        servers.pop(next(iter(servers))).close()
    return servers[key]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marks = {mark.name: mark for mark in pyfuncitem.iter_markers()}
    if INSIDE in os.environ or not marks.keys() & {"isolated", "gpu", "preload"}:
        return None
    variables = {}
    for mark in reversed(list(pyfuncitem.iter_markers("isolated"))):
        variables |= mark.kwargs
    seconds = marks["time_limit"].args[0] if "time_limit" in marks else DEFAULT_SECONDS

    with tempfile.TemporaryDirectory() as folder:
        log, skip_reason = Path(folder, "log"), Path(folder, "skip_reason")
        code = server_for(pyfuncitem, variables).run(
            ["-qs", "-pno:cacheprovider", "--tb=short", "--runxfail", pyfuncitem.nodeid],
            directory=pyfuncitem.config.rootpath,
            environment=variables | {INSIDE: str(skip_reason)},
            log=log,
            seconds=seconds,
        )
        output = "".join(log.read_text(errors="replace").splitlines(True)[-MAX_OUTPUT_LINES:])
        if code != 0:
            ending = f"no end after {seconds} s" if code is None else f"exit code {code}"
            pytest.fail(f"{ending}\n{output}", pytrace=False)
        if skip_reason.exists():
            pytest.skip(skip_reason.read_text())
    print(output)
    return True
