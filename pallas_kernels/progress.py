"""A progress bar on standard error."""

import sys

_WIDTH = 30


def draw(title: str, done: int, total: int) -> None:
    if total:
        bar = ("#" * (_WIDTH * done // total)).ljust(_WIDTH, ".")
        print(f"\r{title} [{bar}] {done}/{total}", end="\n" * (done == total), file=sys.stderr, flush=True)
