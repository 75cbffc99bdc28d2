import os

from vmm._options import backup_directory


def make_backup_directory(path: str | os.PathLike[str]) -> str:
    """Returns its absolute path. It raises now what would otherwise fail a pause."""
    os.makedirs(os.path.expanduser(path), exist_ok=True)
    return backup_directory(path)
