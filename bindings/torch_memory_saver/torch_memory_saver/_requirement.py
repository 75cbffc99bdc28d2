"""Checks for vmm on import. pip is not asked for it, since the index may offer another package."""

from importlib import metadata


def check_for_vmm() -> None:
    wanted = metadata.version("vmm-torch-memory-saver")  # Exactly: it uses vmm.torch.integration.
    try:
        found = metadata.version("gpu-vmm")
    except metadata.PackageNotFoundError:
        found = None
    if found != wanted:
        raise ImportError(
            f"this torch_memory_saver needs gpu-vmm {wanted}, and {found or 'none'} is installed. "
            "Install it from the same checkout or release, with `pip install .` or its wheel. "
            "The package that is named `vmm` on PyPI is a different project."
        )


check_for_vmm()
