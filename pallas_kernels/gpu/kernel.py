"""One description of a launch, for JAX, torch and the interpreter.

An op hands a `Launcher` a kernel body and its operands. Among the operands (any pytree), a `Buffer` reaches the
body as a `Global`, a `Size` as a number, and anything else as it is, fixed at compile time. Under JAX all sizes are
constants. A direct launch passes sizes, row strides and the grid as arguments, so new shapes seldom need a new kernel.
"""

import abc
import dataclasses
import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.devices import Device, traced_for
from pallas_kernels.gpu.memory import Global, Pointer, Shared
from pallas_kernels.gpu.ptx import Value, address_of

GRID_AXIS, CLUSTER_AXIS = "pallas_kernels_block", "pallas_kernels_rank"
_ANY_GRID = 2**20
"""What a kernel is traced with if its grid is passed."""


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array in device memory, whoever owns it. Strides count elements."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    misalignment: int = 0
    """The address modulo 16."""
    handle: Any = None
    """The launcher's own reference to the memory."""
    any_stride: bool = False
    """For a vector of indices: the stride is passed even if it is 1, which costs a little and saves a second kernel."""

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: Any, handle: Any = None) -> "Buffer":
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return cls(tuple(shape), np.dtype(dtype), strides, handle=handle)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def alignment(self) -> int:
        """Every run of the last axis starts on a multiple of this many bytes: a power of two, up to 16."""
        return next(size for size in (16, 8, 4, 2, 1) if self._offset_bits % size == 0)

    @property
    def aligned(self) -> bool:
        """See `Global.aligned`."""
        return self.unit_stride and self._offset_bits % 16 == 0

    @property
    def _offset_bits(self) -> int:
        steps = [stride for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size > 1]
        return functools.reduce(operator.or_, (step * self.dtype.itemsize for step in steps), self.misalignment)

    @property
    def unit_stride(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or 0 in self.shape or self.strides[-1] == 1

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0


@dataclasses.dataclass(frozen=True)
class Size:
    """A non-negative int32 that a kernel need not be recompiled for."""

    value: int


@dataclasses.dataclass(frozen=True)
class _Passed:
    """Stands for the size that a direct launch passes in this place."""

    index: int


_ACCESSES = "read", "update", "write"
"""The order in which a kernel takes its buffers."""


@dataclasses.dataclass(frozen=True)
class _Layout:
    dtype: np.dtype
    shape: tuple[int | _Passed, ...]
    strides: tuple[int | _Passed, ...]
    aligned: bool
    access: str


@dataclasses.dataclass(frozen=True)
class Block:
    """What a kernel body is told about the thread that runs it."""

    index: Value
    """The block's place in the grid; with clusters, its cluster's."""
    rank: Value
    """The block's place in its cluster."""
    thread: Value
    shared: types.SimpleNamespace
    """A `Shared` under each name that the launch asked for."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Everything that determines a kernel's code. Its arguments are the sizes, then the buffers by `_ACCESSES`."""

    body: Callable[..., None]
    capability: tuple[int, int]
    grid: int | None
    """None if it is passed, after the arguments."""
    threads: int
    cluster: int
    shared: tuple[tuple[str, int], ...]
    tree: Any
    leaves: tuple[Any, ...]
    sizes: int

    def call(self, outputs: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Any]:
        """The Pallas kernel, as a function from sizes, inputs and refs to update, to the remaining outputs."""

        def body(*refs: Any, **scratch: Any) -> None:
            token = traced_for.set(self.capability)
            try:
                with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
                    self._run(refs, scratch)
            finally:
                traced_for.reset(token)

        body.__name__ = self.name
        return plgpu.kernel(
            body,
            out_type=tuple(outputs),
            scratch_types={name: plgpu.SMEM((words,), jnp.int32) for name, words in self.shared},
            grid=(self.grid or _ANY_GRID,),
            grid_names=(GRID_AXIS,),
            cluster=(self.cluster,) * (self.cluster > 1),
            cluster_names=(CLUSTER_AXIS,) * (self.cluster > 1),
            num_threads=self.threads // 128,
            thread_name="pallas_kernels_warpgroup",
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
            ),
        )

    def _run(self, refs: Sequence[Any], scratch: Mapping[str, Any]) -> None:
        sizes = [address_of(ref, writes=False)[1] for ref in refs[: self.sizes]]
        ends = itertools.accumulate(map(self.count, _ACCESSES), initial=self.sizes)
        buffers = {access: iter(refs[start:]) for access, start in zip(_ACCESSES, ends, strict=False)}

        def resolve(x: Any) -> Any:
            if isinstance(x, _Layout):
                base = Pointer(*address_of(next(buffers[x.access]), writes=x.access != "read"))
                return Global(base, x.dtype, tuple(map(resolve, x.shape)), tuple(map(resolve, x.strides)), x.aligned)
            return sizes[x.index] if isinstance(x, _Passed) else x

        shared = {name: Shared(address_of(ref, writes=True)[0]) for name, ref in scratch.items()}
        rank = lax.axis_index(CLUSTER_AXIS) if self.cluster > 1 else 0
        block = Block(lax.axis_index(GRID_AXIS), rank, lanes.thread_index(), types.SimpleNamespace(**shared))
        self.body(block, **self.tree.unflatten(map(resolve, self.leaves)))

    @property
    def description(self) -> str:
        """Equal for equal kernels, in any process."""
        settings = [getattr(self, field.name) for field in dataclasses.fields(self)[1:]]
        return f"{self.body.__module__}.{self.body.__qualname__} {settings}"

    @property
    def name(self) -> str:
        return self.body.__name__.strip("_")

    @property
    def arguments(self) -> int:
        return self.sizes + sum(map(self.count, _ACCESSES))

    def count(self, access: str) -> int:
        return sum(isinstance(x, _Layout) and x.access == access for x in self.leaves)

    @functools.lru_cache(maxsize=256)  # noqa: B019 - a Kernel is a small immutable key
    def trace(self) -> Any:
        """The kernel traced on its own. It only takes addresses, so every argument may as well be one byte."""
        byte = jax.ShapeDtypeStruct((1,), jnp.uint8)
        function = jax.jit(self.call([byte] * (self.count("update") + self.count("write"))), keep_unused=True)
        return function.trace(*[byte] * (self.sizes + self.count("read")))


class Launcher(abc.ABC):
    """Runs or records the kernels of one op."""

    passes_sizes: bool
    overlaps: bool
    """A kernel starts while its predecessor runs. In XLA's command buffers it does not, so prefetching only costs."""
    is_coarse = False
    """The caller would rather have few kernels than each tuned to its shape."""

    def __init__(self, device: Device) -> None:
        self.device = device

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], dtype: Any) -> Buffer:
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

    def spreading(self, blocks: int, shared: dict[str, int]) -> dict[str, int]:
        """`shared`, padded so that every multiprocessor gets an equal part of a grid of `blocks`.

        Blocks that start while their predecessor runs otherwise crowd wherever it has finished first.
        """
        lacking = self.device.words_to_admit_only(blocks // self.device.multiprocessors) - sum(shared.values())
        # By its name the padding comes first, where it cannot hide an access past the end from a checker.
        return shared | {"_padding": lacking} if self.overlaps and lacking > 0 else shared

    def launch(
        self,
        body: Callable[..., None],
        operands: Mapping[str, Any],
        *,
        writes: Iterable[Buffer | None] = (),
        updates: Sequence[Buffer] = (),
        grid: int,
        threads: int,
        cluster: int = 1,
        shared: Mapping[str, int] = types.MappingProxyType({}),
    ) -> None:
        """Calls `body(block, **operands)` in `grid` clusters of blocks. `shared` gives sizes in words.

        The buffers in `writes` start undefined; those in `updates` keep whatever earlier kernels put there.
        """
        accesses = dict.fromkeys(writes, "write") | {x: "write" if x.handle is None else "update" for x in updates}
        buffers: dict[str, list[Buffer]] = {access: [] for access in _ACCESSES}
        sizes: list[int] = []

        def size(value: int) -> int | _Passed:
            if not self.passes_sizes or value > lanes.INT_MAX:
                return value
            sizes.append(value << 32)  # A kernel takes only addresses, which it assumes to be aligned.
            return _Passed(len(sizes) - 1)

        def describe(x: Any) -> Any:
            if not isinstance(x, Buffer):
                return size(x.value) if isinstance(x, Size) else x
            access = accesses.get(x, "read")
            buffers[access].append(x)
            # Indices are taken one at a time, so their every stride and alignment is not worth a kernel of its own.
            is_index, item = x.dtype.name in ("int32", "int64"), x.dtype.itemsize
            strides = [size(stride * item) for stride in x.strides[:-1]]
            for stride in x.strides[-1:]:
                is_fixed = not x.any_stride and x.unit_stride
                strides.append(item if is_fixed else size(stride * item) if is_index else stride * item)
            aligned = not (is_index and (x.ndim < 2 or access != "read")) and x.aligned
            return _Layout(x.dtype, tuple(map(size, x.shape)), tuple(strides), aligned, access)

        self._check(body.__name__, grid, cluster, sum(shared.values()))
        leaves, tree = jax.tree.flatten(dict(operands))
        described = tuple(map(describe, leaves))
        shape = None if self.passes_sizes else grid, threads, cluster, tuple(shared.items())
        kernel = Kernel(body, self.device.capability, *shape, tree, described, len(sizes))
        self.enqueue(kernel, grid, sizes, buffers["read"], buffers["update"] + buffers["write"])

    def _check(self, name: str, grid: int, cluster: int, shared_words: int) -> None:
        device, most = self.device, lanes.INT_MAX // cluster
        if not 1 <= grid <= most:
            raise ValueError(f"{name} would need a grid of {grid}, and the limit is {most}; split the batch")
        if cluster > device.widest_cluster or not device.resident_blocks(shared_words):
            raise ValueError(
                f"{name} needs clusters of {cluster} blocks with {4 * shared_words} bytes of shared memory each, "
                f"which {device.name} cannot hold; pass implementation='xla'"
            )


def bucket(n: int) -> int:
    """The next power of two: what a count is rounded to before it may shape a kernel."""
    return 1 << max(n - 1, 0).bit_length()


def elementwise[T](arrays: T) -> T:
    """For arrays that a kernel reads an element at a time, whose alignment must not call for another kernel."""
    return jax.tree.map(lambda x: dataclasses.replace(x, misalignment=4) if isinstance(x, Buffer) else x, arrays)
