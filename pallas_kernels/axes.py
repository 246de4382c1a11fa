"""Engines and checkpoints hold some arrays with more axes than an op asks for. Merging those moves no data.

Lengths come as `[requests, drafts]` or `[rows, 1]`, `a_log` as `[1, 1, H, 1]`, a convolution's weight as `[C, 1, 4]`.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from pallas_kernels import checks
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

type Axes = Mapping[str, int]
"""How many axes an op wants, by `argument` or `argument.member`. Surplus ones are merged into the last."""


@dataclasses.dataclass(frozen=True)
class RowAxes:
    """Where a call's rows lie, if each row of its results depends only on that row of these arguments."""

    arguments: Mapping[str, int]
    """The axis, by `argument` or `argument.member`. The first one must be an array."""
    results: int = 0
    count: int = 1
    """So many consecutive axes hold rows."""
    together: int = 1
    """Rows belong together in runs of this many."""


def leading(*names: str) -> dict[str, int]:
    return dict.fromkeys(names, 0)


def vectors(*names: str) -> dict[str, int]:
    return dict.fromkeys(names, 1)


def _merge_buffer(name: str, x: Buffer, shape: tuple[int, ...]) -> Buffer:
    kept = max(len(shape) - 1, 0)
    merged = [(size, stride) for size, stride in zip(x.shape[kept:], x.strides[kept:], strict=True) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(merged)):
        raise ValueError(f"{name} must be viewable as {list(shape)}, got strides {x.strides}; {checks.LAYOUT_ADVICE}")
    strides = *x.strides[:kept], merged[-1][1] if merged else 1
    return dataclasses.replace(x, shape=shape, strides=strides[: len(shape)])


def _merge(name: str, x: Any, axes: int) -> Any:
    if getattr(x, "ndim", 0) <= axes or (not axes and math.prod(x.shape) != 1):
        return x
    shape = (*x.shape[: axes - 1], math.prod(x.shape[axes - 1 :])) if axes else ()
    return _merge_buffer(name, x, shape) if isinstance(x, Buffer) else x.reshape(shape)


def merge(wanted: Axes, arguments: dict[str, Any]) -> dict[str, Any]:
    """For `Buffer`s, or either framework's arrays. Whatever else an argument is, the op's check will say."""
    arguments = dict(arguments)
    for path, axes in wanted.items():
        name, _, member = path.partition(".")
        given = getattr(arguments.get(name), member, None) if member else arguments.get(name)
        if (merged := _merge(path, given, axes)) is not given:
            arguments[name] = dataclasses.replace(arguments[name], **{member: merged}) if member else merged
    return arguments


def as_rows(x: Buffer) -> Buffer:
    """With its leading axes merged into one, or into as few as its strides allow. `vector_at` takes any number."""
    if x.ndim == 2:
        return x
    merged: list[tuple[int, int]] = []
    for size, stride in zip(x.shape[:-1], x.strides, strict=False):
        if merged and (merged[-1][1] == size * stride or not all(x.shape)):
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    sizes, strides = zip(*merged or [(1, 0)], strict=True)
    return dataclasses.replace(x, shape=(*sizes, x.shape[-1]), strides=(*strides, x.strides[-1]))


def vector_at(array: Global, index: Value, axes: int = 1) -> Global:
    """Indexes all but the last `axes` axes as one."""
    leading = len(array.shape) - axes
    base = array.base
    for axis in reversed(range(leading)):
        rest = lanes.divide(index, array.shape[axis]) if axis else 0
        base, index = base.advance(index - rest * array.shape[axis], array.strides[axis]), rest
    return Global(base, array.dtype, array.shape[leading:], array.strides[leading:], array.aligned)
