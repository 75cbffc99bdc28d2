"""Runs marked tests in processes of their own, since a fault spoils a whole process."""

import contextlib
import os
import subprocess
import sys

import pytest

import vmm

INSIDE = "VMM_TEST_IS_ISOLATED"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and vmm.gpu_count() == 0:
        (pytest.fail if os.environ.get("VMM_REQUIRE_GPU") else pytest.skip)("no device")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marks = {mark.name: mark for mark in pyfuncitem.iter_markers()}
    if INSIDE in os.environ or not marks.keys() & {"isolated", "gpu", "preload"}:
        return None
    context = contextlib.nullcontext()
    if "preload" in marks:
        from torch_memory_saver import configure_subprocess

        context = configure_subprocess()
    environment = {INSIDE: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for mark in pyfuncitem.iter_markers("isolated"):
        environment |= mark.kwargs
    with context:
        child = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-qs",
                "-pno:cacheprovider",
                "--tb=short",
                pyfuncitem.nodeid,
            ],
            cwd=pyfuncitem.config.rootpath,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=90,
        )
    if child.returncode != 0:
        pytest.fail(f"exit code {child.returncode}\n{child.stdout}", pytrace=False)
    return True
