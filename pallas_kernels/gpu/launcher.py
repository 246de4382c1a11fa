"""One description of a launch, for JAX, torch and the interpreters.

An op hands a `Launcher` a kernel's body and its operands. Among the operands (any pytree), a `Buffer` reaches the body
as a `Global`, a `Size` as a number, and anything else as it is, fixed at compile time. Under JAX all sizes are
constants. A direct launch passes sizes, row strides and the grid as arguments, so new shapes seldom need a new kernel.
"""

import abc
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Concatenate

import jax
from jax.typing import DTypeLike

from pallas_kernels.gpu import lanes, tiles
from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import ACCESSES, SIZE_SHIFT, Access, Cta, Kernel, Layout, Passed


@dataclasses.dataclass(frozen=True)
class Bound[First]:
    """A kernel's body with its operands. `First` tells the kind: a `Cta`, or a `tiles.Warpgroup`."""

    body: Callable[Concatenate[First, ...], None]
    operands: Mapping[str, object]


def bind[First, **P](body: Callable[Concatenate[First, P], None], /, *_: P.args, **operands: P.kwargs) -> Bound[First]:
    """Takes the operands by keyword, so that a type checker compares them with the body's signature."""
    return Bound(body, operands)


@dataclasses.dataclass(frozen=True)
class Resources:
    """What each CTA of a per-thread kernel needs."""

    threads: int
    cluster: int = 1
    shared: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Sizes in words."""


class _Arguments:
    """Sorts a launch's operands into what is compiled in, and the sizes and buffers that are passed."""

    def __init__(self, passes_sizes: bool, writes: Iterable[Buffer | None], updates: Iterable[Buffer]) -> None:
        self.passes_sizes = passes_sizes
        self.accesses: dict[Buffer | None, Access] = dict.fromkeys(writes, "write")
        self.accesses.update({x: "write" if x.handle is None else "update" for x in updates})
        self.buffers: dict[Access, list[Buffer]] = {access: [] for access in ACCESSES}
        self.sizes: list[int] = []

    def describe(self, x: object) -> object:
        if isinstance(x, tiles.Tiled):
            return self._tiled(x.buffer)
        return self._global(x) if isinstance(x, Buffer) else self._size(x.value) if isinstance(x, Size) else x

    def _size(self, value: int) -> int | Passed:
        if not self.passes_sizes or value > lanes.INT_MAX:
            return value
        self.sizes.append(value << SIZE_SHIFT)
        return Passed(len(self.sizes) - 1)

    def _add(self, x: Buffer) -> Access:
        access = self.accesses.get(x, "read")
        self.buffers[access].append(x)
        return access

    def _global(self, x: Buffer) -> Layout:
        # Indices are taken one at a time, so their every stride and alignment is not worth a kernel of its own.
        access, is_index, item = self._add(x), x.dtype.name in ("int32", "int64"), x.dtype.itemsize
        strides = [self._size(stride * item) for stride in x.strides[:-1]]
        for stride in x.strides[-1:]:
            is_fixed = not x.any_stride and x.unit_stride
            strides.append(item if is_fixed else self._size(stride * item) if is_index else stride * item)
        aligned = not (is_index and (x.ndim < 2 or access != "read")) and x.aligned
        return Layout(x.dtype, tuple(map(self._size, x.shape)), tuple(strides), aligned, access)

    def _tiled(self, x: Buffer) -> Layout:
        enclosing = tiles.enclosing_shape(x)
        assert enclosing, "check it with checks.tileable"
        inner = tuple(map(int, enclosing[1:]))
        strides = tuple(stride * x.dtype.itemsize for stride in Buffer.dense((1, *inner), x.dtype).strides)
        shape = self._size(x.shape[0]), *map(int, x.shape[1:])
        return tiles.TiledLayout(x.dtype, shape, strides, True, self._add(x), inner)


class Launcher(abc.ABC):
    """Runs or records the kernels of one op.

    In each kind of launch, the buffers in `writes` start undefined, and those in `updates` keep whatever earlier
    kernels put there. `grid` counts clusters, which by default are single CTAs.
    """

    passes_sizes: bool
    overlaps: bool
    """A kernel starts while its predecessor runs. In XLA's command buffers it does not, so prefetching only costs."""
    is_coarse = False
    """The caller would rather have few kernels than each tuned to its shape."""

    def __init__(self, device: Device, interpreted: bool = False) -> None:
        """If `interpreted`, the kernels will run on the CPU."""
        self.device, self.interpreted = device, interpreted

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        """Uninitialised memory."""

    @abc.abstractmethod
    def enqueue(self, kernel: Kernel, grid: int, sizes: list[int], inputs: list[Buffer], outputs: list[Buffer]) -> None:
        """The outputs begin with those that are updated."""

    def reserve(self, scratch_bytes: int) -> None:  # noqa: B027 - XLA plans its own memory
        """Asks for at least this much scratch, so that calls of different sizes can reuse one allocation."""

    def for_each(self, stop: int, step: int, changed: Sequence[Buffer], body: Callable[[Size | Buffer], None]) -> None:
        """Repeats the launches of `body(a multiple of step, as an operand)`, which update only what is in `changed`."""
        for turn in range(-(-stop // step)):
            body(Size(turn * step))

    def blocks(self, n: int) -> int:
        """A grid for `n` units of work. An empty one cannot be launched."""
        return max(n, 1)

    def spreading(self, ctas: int, shared: dict[str, int]) -> dict[str, int]:
        """`shared`, padded so that every multiprocessor gets an equal part of a grid of `ctas`.

        CTAs that start while their predecessor runs otherwise crowd wherever it has finished first.
        """
        lacking = self.device.words_to_admit_only(ctas // self.device.multiprocessors) - sum(shared.values())
        # By its name the padding comes first, where it cannot hide an access past the end from a checker.
        return shared | {"_padding": lacking} if self.overlaps and lacking > 0 else shared

    def per_thread(
        self,
        kernel: Bound[Cta],
        resources: Resources,
        *,
        grid: int,
        writes: Iterable[Buffer | None] = (),
        updates: Sequence[Buffer] = (),
    ) -> None:
        """Launches a per-thread kernel."""
        threads, cluster, shared = resources.threads, resources.cluster, resources.shared
        if cluster > self.device.widest_cluster or not self.device.holds(shared):
            raise ValueError(
                f"{kernel.body.__name__} needs clusters of {cluster} thread blocks with {4 * sum(shared.values())} "
                f"bytes of shared memory each, which {self.device.name} cannot hold; pass implementation='xla'"
            )
        self._start(Kernel, kernel, _Arguments(self.passes_sizes, writes, updates), grid, threads, cluster, shared)

    def in_tiles(
        self,
        kernel: Bound[tiles.Warpgroup],
        shared: Mapping[str, object],
        *,
        grid: int,
        warpgroups: int = 1,
        cluster: int = 1,
        writes: Iterable[Buffer | None] = (),
        updates: Sequence[Buffer] = (),
        auto_barriers: bool = True,
    ) -> None:
        """Launches a kernel in stock Pallas. `shared` has its scratch types, such as `plgpu.SMEM` and `Barrier`."""
        arguments = _Arguments(self.passes_sizes, writes, updates)
        kind = functools.partial(tiles.TileKernel, auto_barriers=auto_barriers)
        self._start(kind, kernel, arguments, grid, 128 * warpgroups, cluster, shared)

    def launch(
        self,
        body: Callable[..., None],
        operands: Mapping[str, object],
        *,
        writes: Iterable[Buffer | None] = (),
        updates: Sequence[Buffer] = (),
        grid: int,
        threads: int,
        cluster: int = 1,
        shared: Mapping[str, int] = types.MappingProxyType({}),
    ) -> None:
        """`per_thread`, for code that needs no type checking."""
        resources = Resources(threads, cluster, shared)
        self.per_thread(Bound(body, operands), resources, grid=grid, writes=writes, updates=updates)

    def _start[First](
        self,
        kind: Callable[..., Kernel],
        bound: Bound[First],
        arguments: _Arguments,
        grid: int,
        threads: int,
        cluster: int,
        shared: Mapping[str, object],
    ) -> None:
        if not 1 <= grid <= (most := lanes.INT_MAX // cluster):
            name = bound.body.__name__
            raise ValueError(f"{name} would need a grid of {grid}, and the limit is {most}; split the batch")
        leaves, tree = jax.tree.flatten(dict(bound.operands))
        described = tuple(map(arguments.describe, leaves))
        shape = None if self.passes_sizes else grid, threads, cluster, tuple(shared.items())
        kernel = kind(bound.body, self.device.capability, *shape, tree, described, len(arguments.sizes))
        buffers = arguments.buffers
        self.enqueue(kernel, grid, arguments.sizes, buffers["read"], buffers["update"] + buffers["write"])
