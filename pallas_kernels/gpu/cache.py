"""Lowered kernels on disk. Lowering is the larger part of compiling, and the part that holds the interpreter lock.

An entry is its SHA-256 and then its module. It appears by a rename, so any number of processes may share a folder.
"""

import contextlib
import hashlib
import os
import pathlib
import tempfile
import warnings
from collections.abc import Callable

import jax
import jaxlib

from pallas_kernels import source

SETTING = "PALLAS_KERNELS_CACHE_DIR"
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> pathlib.Path | None:
    """None if the cache is switched off."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pallas-kernels")
    return pathlib.Path(chosen) if (chosen := os.environ.get(SETTING, default)) else None


def _read(path: pathlib.Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        entry = b""
    module = entry[_DIGEST_BYTES:]
    if entry[:_DIGEST_BYTES] == hashlib.sha256(path.name.encode() + module).digest():
        return module
    warnings.warn(f"the compile cache's entry {path} is damaged, and is being rebuilt", stacklevel=2)
    return None


def _write(path: pathlib.Path, module: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(hashlib.sha256(path.name.encode() + module).digest() + module)
        os.chmod(partial, 0o644)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def fetch(description: str, build: Callable[[], bytes]) -> bytes:
    """The module that `description` determines, from the cache if it is there."""
    edition = f"jax-{jax.__version__}-{jaxlib.__version__}-{source.digest()}"
    if (root := folder()) is None or not source.is_as_imported():
        return build()
    path = root / edition / hashlib.sha256(description.encode()).hexdigest()
    if (module := _read(path)) is not None:
        return module
    module = build()
    if source.is_as_imported():
        try:
            _write(path, module)
        except OSError as error:
            warnings.warn(f"the compile cache in {root} is bypassed ({error.strerror}); see {SETTING}", stacklevel=2)
    return module
