"""Which source this process runs. The package imports this first, and it imports nothing heavy."""

import functools
import hashlib
import os
import pathlib

_PACKAGE = pathlib.Path(__file__).parent


def _survey() -> dict[str, tuple[int, int, int]]:
    """What changes whenever a file does, by its path. Two of the folders are links."""
    paths = [f"{folder}/{name}" for folder, _, names in os.walk(_PACKAGE, followlinks=True) for name in names]
    stats = {path: os.stat(path) for path in sorted(paths) if path.endswith(".py") and os.path.exists(path)}
    return {path: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()}


_AT_IMPORT = _survey()


def is_as_imported() -> bool:
    """Modules are imported as they are needed, so after any change the files no longer say what this process runs."""
    return bool(_AT_IMPORT) and _survey() == _AT_IMPORT


@functools.cache
def digest() -> str:
    """Of the files as they are at the first call."""
    whole = hashlib.sha256()
    for path in map(pathlib.Path, _survey()):
        whole.update(path.relative_to(_PACKAGE).as_posix().encode() + b"\0" + path.read_bytes())
    return whole.hexdigest()[:16]
