"""The `vmm` command. It is a program of its own in this package, which this one becomes."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    command = Path(__file__).with_name("bin") / "vmm"
    if not command.exists():
        sys.exit("vmm: this package has no command, since it was built without a CUDA toolkit")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(command, ["vmm", *sys.argv[1:]])


if __name__ == "__main__":
    main()
