"""Argument checks that several ops share. Each error names the argument, what it was, and what would work."""

import math
from collections.abc import Sequence
from types import UnionType
from typing import cast

from pallas_kernels.gpu import tiles
from pallas_kernels.gpu.buffer import Buffer

INDEX = ("int32", "int64")
FLOATS = ("bfloat16", "float16", "float32")
WIDEST_FIRST = ("float32", "bfloat16", "float16")
"""The same, for what should not be rounded: an error suggests casting to the first."""
MAX_K = 4096
MAX_WIDTH = 2**21
LAYOUT_ADVICE = "use .clone(memory_format=torch.contiguous_format), or pass implementation='xla'"


def array(name: str, x: object, dtypes: Sequence[str], *shape: int | str) -> Buffer:
    """Requires an array of the given shape, in which a string stands for any size."""
    fits = isinstance(x, Buffer) and _has_shape(x, shape)
    if isinstance(x, Buffer) and fits and x.dtype.name in dtypes:
        return x
    wanted = f"{' or '.join(dtypes)} [{', '.join(map(str, shape))}]"
    if not isinstance(x, Buffer):
        raise TypeError(f"{name} must be an array of {wanted}, got {type(x).__name__}")
    advice = f"; {_conversion(x.dtype.name, dtypes)}" if fits else ""
    raise ValueError(f"{name} must be {wanted}, got {x.dtype.name} {list(x.shape)}{advice}")


def together(given: dict[str, object]) -> None:
    """Of two arguments, by name."""
    if len({x is None for x in given.values()}) > 1:
        raise ValueError(f"{' and '.join(given)} must be given together, or both be None")


def _has_shape(x: Buffer, shape: Sequence[int | str]) -> bool:
    return x.ndim == len(shape) and all(isinstance(n, str) or n == m for n, m in zip(shape, x.shape, strict=True))


def _conversion(given: str, wanted: Sequence[str]) -> str:
    """Engines keep packed and FP8 values in any type of one byte, which a cast would garble."""
    of_one_byte = [name for name in wanted if "8" in name]
    if "8" in given and of_one_byte:
        return f"if it holds the bytes of {of_one_byte[0]}, view it as that"
    return f"cast it to {wanted[0]}"


def optional(name: str, x: object, dtypes: Sequence[str], *shape: int | str) -> None:
    if x is not None:
        array(name, x, dtypes, *shape)


def record(name: str, x: object, *kinds: type) -> None:
    if not isinstance(x, kinds):
        raise TypeError(f"{name} must be a {' or a '.join(kind.__name__ for kind in kinds)}, got {_kind(x)}")


def _kind(x: object) -> str:
    return "an array" if isinstance(x, Buffer) else type(x).__name__


def pair(name: str, x: object, members: str) -> None:
    if not isinstance(x, tuple) or len(x) != 2 or any(member is None for member in x):
        raise TypeError(f"{name} must be a pair {members}")


def _static(name: str, x: object, kinds: type | UnionType, wanted: str) -> None:
    if not isinstance(x, kinds) or isinstance(x, bool) != (kinds is bool):
        raise TypeError(f"{name} must be {wanted} (static under jax.jit), got {_kind(x)}")


def integer(name: str, x: object, low: int, high: int) -> int:
    _static(name, x, int, "a Python int")
    if not low <= cast(int, x) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {x}")
    return cast(int, x)


def number(name: str, x: object, sign: int) -> None:
    _static(name, x, int | float, "a Python number")
    if not 0 < sign * cast(float, x) < math.inf:
        raise ValueError(f"{name} must be finite and {'positive' if sign > 0 else 'negative'}, got {x}")


def flag(name: str, x: object) -> None:
    _static(name, x, bool, "True or False")


def width(name: str, size: int) -> None:
    if not 1 <= size <= MAX_WIDTH:
        raise ValueError(f"{name} must cover from 1 to {MAX_WIDTH} positions a row, got {size}")


def unit_stride(name: str, x: Buffer) -> None:
    if not x.unit_stride:
        raise ValueError(f"{name} must have stride 1 in its last axis, got strides {x.strides}; {LAYOUT_ADVICE}")


def aligned(name: str, x: Buffer, size: int = 16) -> None:
    if not x.unit_stride or x.alignment < size:
        raise ValueError(
            f"{name} must have a contiguous last axis whose runs start on multiples of {size} bytes, got strides "
            f"{x.strides} and an address of {x.misalignment} modulo 16; {LAYOUT_ADVICE}"
        )


def tileable(name: str, x: Buffer, tile: tuple[int, ...] = ()) -> None:
    """For an array that a kernel in tiles takes as a ref. `tile` is the tiling of its copy in shared memory."""
    aligned(name, x)
    if (enclosing := tiles.enclosing_shape(x)) is None:
        raise ValueError(f"{name} must be a slice of a contiguous array, got strides {x.strides}; {LAYOUT_ADVICE}")
    if any(size % n for size, n in zip(reversed(enclosing), reversed(tile), strict=False)):
        raise ValueError(
            f"{name} must be a slice of an array of whole {list(tile)} tiles, got strides {x.strides}; {LAYOUT_ADVICE}"
        )


def output(name: str, x: object, dtype: str, *shape: int, exact: bool = False) -> None:
    """Checks a caller's output, if there is one. Unless `exact`, its last two axes may have surplus."""
    if x is None:
        return
    x = array(name, x, [dtype], *shape[:-2], *(n if exact else f"at least {n}" for n in shape[-2:]))
    if any(have < need for have, need in zip(x.shape, shape, strict=True)):
        raise ValueError(f"{name} must be at least {list(shape)}, got {list(x.shape)}")
    unit_stride(name, x)
    distinct(name, x)


def distinct(name: str, x: Buffer) -> None:
    """For an array that is written: no two of its elements may be one in memory, as they are after `expand`."""
    reach = 1
    for stride, size in sorted(zip(x.strides, x.shape, strict=True)):
        if size > 1 and stride < reach and all(x.shape):
            raise ValueError(
                f"{name} must have rows that do not overlap, got strides {x.strides} for {list(x.shape)}; "
                "give it memory of its own with .contiguous()"
            )
        reach += (size - 1) * stride
