"""Follows each page of the manual from top to bottom, and runs the programs in programs/.

scripts/test-torch 2.11 --python tests/manual/run.py [page or program...]
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blocks import PAGES, ROOT, Block, blocks_of

import vmm

HERE = Path(__file__).resolve().parent
PACKAGE = Path(vmm.__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
COMPILERS = {
    "c": [
        "cc",
        "main.c",
        *WARNINGS,
        f"-I{PACKAGE}",
        f"-L{PACKAGE}",
        f"-Wl,-rpath,{PACKAGE}",
        "-lvmm",
    ],
    "cpp": [os.environ.get("CXX", "c++"), "main.cpp", *WARNINGS, "-std=c++20", "-Iinclude"],
}
# A reader lets a program start before typing the next line.
WAIT_FOR_START = "until [[ -e ~/started-$! ]]; do kill -0 $!; sleep 0.1; done"


def run(command: list[str], folder: Path, environment: dict[str, str] | None = None) -> None:
    """Raises an error with the command's output if it fails. Ends what it leaves running."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            ["timeout", "1200", *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        status = process.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if status != 0:
            output.seek(0)
            raise RuntimeError(f"{command[0]} ended with status {status}:\n{output.read()}")


def copy_checkout(folder: Path) -> None:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    shutil.copy(HERE / "stand_ins/llama-server", folder / "train.py")


def shell_environment(home: Path) -> dict[str, str]:
    """One in which commands install only under `home`, and build quickly."""
    path = [home / "venv/bin", HERE / "stand_ins", PACKAGE / "bin", os.environ["PATH"]]
    return os.environ | {
        "HOME": str(home),
        "PATH": os.pathsep.join(map(str, path)),
        "PYTHONPATH": "",
        "CMAKE_TOOLCHAIN_FILE": str(HERE / "quick_build.cmake"),
        "CUDAARCHS": "90",
        "VMM_BACKEND": "host",  # Only pip reads it.
        "VMM_RUN_DIRECTORY": str(home / "run"),
        "VMM_CUDA_STAND_IN_MIB": "81920",
    }


def follow(block: Block, home: Path) -> None:
    folder = home / "vmm"
    if block.file_name:
        (folder / block.file_name).write_text(block.code)
    if not block.is_program:
        return
    if block.language == "sh":
        if not (home / "venv").exists():
            venv.create(home / "venv", symlinks=True, with_pip="pip " in block.page.read_text())
        script = re.sub(r" &( +#.*)?$", f" & {WAIT_FOR_START}", block.code, flags=re.MULTILINE)
        # With -e alone, Bash goes on after a failure on the left of &&.
        script = script.replace(" && ", " || exit; ")
        run(["bash", "-exo", "pipefail", "-c", script], folder, shell_environment(home))
    elif block.language == "python":
        (home / "main.py").write_text(block.code)
        run([sys.executable, "main.py"], home)
    else:
        (folder / f"main.{block.language}").write_text(block.code)
        run([*COMPILERS[block.language], "-o", str(home / "main")], folder)
        run([str(home / "main")], folder)


def passes(path: Path) -> bool:
    """Follows a page, or runs a program, and prints the result."""
    step: object = path.relative_to(ROOT)
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        try:
            if path.suffix == ".py":
                run([sys.executable, str(path)], home)
                print(f"{step}: passed", flush=True)
                return True
            copy_checkout(home / "vmm")
            for step in blocks_of(path):
                if not step.is_listed and (step.is_program or step.file_name):
                    follow(step, home)
                    print(f"{step}: passed", flush=True)
        except RuntimeError as error:
            print(f"{step}: FAILED: {error}", flush=True)
            return False
    return True


if __name__ == "__main__":
    chosen = [Path(name).resolve() for name in sys.argv[1:]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, chosen or [*PAGES, *sorted(HERE.glob("programs/*.py"))]))
    sys.exit(0 if all(results) else 1)
