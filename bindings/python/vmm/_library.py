"""The compiled module, imported at first use so that libvmm shares PyTorch's HIP runtime."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["native"]

if TYPE_CHECKING:
    from . import _native as native
else:

    class _ImportAtFirstUse:
        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):  # Tools that inspect modules ask for these.
                raise AttributeError(name)
            # All at once, because nothing can be imported while the interpreter exits.
            module = importlib.import_module("._native", __package__)
            vars(self).update({k: v for k, v in vars(module).items() if not k.startswith("_")})
            return getattr(module, name)

    native = _ImportAtFirstUse()
