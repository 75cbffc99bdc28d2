"""All that knows PyTorch's private parts. Importing it checks PyTorch's version.

What can be looked up or measured is checked when it is first needed. The order of two virtual
functions and the layout of one table cannot be, so a release that is not known is refused.
"""

import os

import torch

from ..._errors import Unavailable

_OLDEST = "2.10"  # Earlier ones route nested pools wrongly.
_NEWEST = "2.16"
_FIRST_UNKNOWN = "2.17"
_ACCEPT_UNKNOWN = "VMM_ACCEPT_UNKNOWN_TORCH"


def check_version() -> None:
    version = torch.__version__
    if version < f"{_OLDEST}.0a0":
        raise Unavailable(f"vmm needs PyTorch {_OLDEST} or later, and this is {version}")
    if version >= f"{_FIRST_UNKNOWN}.0.dev0" and os.environ.get(_ACCEPT_UNKNOWN) != "1":
        raise Unavailable(
            f"this vmm knows PyTorch {_OLDEST} to {_NEWEST}, and this is {version}. It relies on "
            f"private parts that may have changed, so upgrade vmm. To run vmm's own tests on this "
            f"release, set {_ACCEPT_UNKNOWN}=1"
        )


def unknown_build(problem: object) -> Unavailable:
    return Unavailable(f"{problem} (PyTorch {torch.__version__})")


check_version()
