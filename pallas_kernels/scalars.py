"""Indices that may be a Python int or a scalar on the device: `layer=`, on a pool's leading axis, and `rank=`."""

from collections.abc import Sequence
from typing import overload

from pallas_kernels import checks
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

type Scalar = Global | Value
"""Such an index in a kernel, before it is `read`."""


def check(name: str, index: object, count: int) -> None:
    if isinstance(index, Buffer):
        checks.array(name, index, checks.INDEX)
    else:
        checks.integer(name, index, 0, count - 1)


def check_pool(name: str, pool: object, layer: object, dtypes: Sequence[str], *shape: int | str) -> Buffer:
    """Requires an array of `shape`, behind a layer axis if and only if there is a layer."""
    if isinstance(pool, Buffer) and pool.ndim == len(shape) + 1 and layer is None:
        raise ValueError(f"{name} has a layer axis, {list(pool.shape)}, so layer must say which one to use")
    pool = checks.array(name, pool, dtypes, *["layers"] * (layer is not None), *shape)
    if layer is not None:
        check("layer", layer, pool.shape[0])
    return pool


@overload
def operand(index: int | Buffer) -> Scalar: ...
@overload
def operand(index: None) -> None: ...
def operand(index: int | Buffer | None) -> Scalar | None:
    """All values share one kernel."""
    return Size(index) if isinstance(index, int) else index


def read(index: Scalar) -> Value:
    return index.integer() if isinstance(index, Global) else index


def layer_of(pool: Global, layer: Scalar | None) -> tuple[Global, Value]:
    """One layer of a pool, and the size of its first axis: 0 if there is no such layer."""
    if layer is None:
        return pool, pool.shape[0]
    index = read(layer)
    return pool[index], lanes.pick(lanes.below(index, pool.shape[0]), pool.shape[1], 0)
