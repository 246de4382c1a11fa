"""A kernel as the compiler, the cache and the interpreter know it: its body, and all that its code depends on.

Pallas passes a kernel nothing but arrays of fixed shape. A per-thread kernel uses only their addresses, so it is traced
with one byte for each, and that leaves room for a trick: a number that is to arrive at run time is passed as the high
word of an address that is never read. (The low word would not do, because the compiler takes addresses to be aligned.)
A direct launch therefore hands over this array of pointers:

    size << 32, ...    read, ...    updated, ...    written, ...    grid

Under JAX there are no such sizes and the grid is fixed, since every shape is compiled anyway.
"""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.memory import Global, Pointer, Shared
from pallas_kernels.gpu.ptx import Value, address_of

GRID_AXIS, CLUSTER_AXIS, WARPGROUP_AXIS = "pallas_kernels_cta", "pallas_kernels_member", "pallas_kernels_warpgroup"
SIZE_SHIFT = 32
ONE_BYTE = jax.ShapeDtypeStruct((1,), jnp.uint8)
_ANY_GRID = 2**20
"""What a kernel is traced with if its grid is passed."""

type Access = Literal["read", "update", "write"]
ACCESSES: tuple[Access, ...] = "read", "update", "write"
"""The order in which a kernel takes its buffers."""


@dataclasses.dataclass(frozen=True)
class Passed:
    """Stands for the size that a direct launch passes in this place."""

    index: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """Stands for a buffer. Strides count bytes."""

    dtype: np.dtype
    shape: tuple[int | Passed, ...]
    strides: tuple[int | Passed, ...]
    aligned: bool
    access: Access


@dataclasses.dataclass(frozen=True)
class Cta:
    """What a per-thread kernel is told about the thread that runs it, and about its CTA (CUDA's thread block)."""

    index: Value
    """The CTA's place in the grid; with clusters, its cluster's."""
    member: Value
    """The CTA's place in its cluster."""
    thread: Value
    shared: types.SimpleNamespace
    """A `Shared` under each name that the launch asked for."""

    @property
    def rank(self) -> Value:
        """The name of `member` in the first release."""
        return self.member


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Everything that determines a kernel's code."""

    body: Callable[..., None]
    capability: tuple[int, int]
    grid: int | None
    """None if it is passed."""
    threads: int
    cluster: int
    shared: tuple[tuple[str, Any], ...]
    """By name: a number of words, or for a kernel in tiles one of Pallas's scratch types."""
    tree: Any
    leaves: tuple[object, ...]
    """Of the operands, whose structure is `tree`: a `Layout`, a `Passed` or a constant each."""
    sizes: int

    @property
    def name(self) -> str:
        return self.body.__name__.strip("_")

    @property
    def description(self) -> str:
        """Equal for equal kernels, in any process."""
        settings = [getattr(self, field.name) for field in dataclasses.fields(self)[1:]]
        return f"{self.body.__module__}.{self.body.__qualname__} {settings}"

    @property
    def layouts(self) -> list[Layout]:
        """In the order of the kernel's arguments."""
        return [x for access in ACCESSES for x in self.leaves if isinstance(x, Layout) and x.access == access]

    @property
    def arguments(self) -> int:
        return self.sizes + len(self.layouts)

    def count(self, access: Access) -> int:
        return sum(x.access == access for x in self.layouts)

    def call(self, outputs: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Sequence[jax.Array]]:
        """The Pallas kernel, as a function from sizes, inputs and refs to update, to the remaining outputs."""

        def body(*refs: jax.Ref, **scratch: jax.Ref) -> None:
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
            grid=(self.grid or _ANY_GRID,),
            grid_names=(GRID_AXIS,),
            cluster=(self.cluster,) * (self.cluster > 1),
            cluster_names=(CLUSTER_AXIS,) * (self.cluster > 1),
            num_threads=self.threads // 128,
            thread_name=WARPGROUP_AXIS,
            **self._options(),
        )

    @functools.lru_cache(maxsize=256)  # noqa: B019 - a Kernel is a small immutable key
    def trace(self) -> jax.stages.Traced:
        """The kernel traced on its own."""
        traced_as, inputs = list(map(self._traced_as, self.layouts)), self.count("read")
        function = jax.jit(self.call(traced_as[inputs:]), keep_unused=True)
        return function.trace(*[ONE_BYTE] * self.sizes, *traced_as[:inputs])

    def _traced_as(self, layout: Layout) -> jax.ShapeDtypeStruct:
        return ONE_BYTE

    def _options(self) -> dict[str, Any]:
        """Of `plgpu.kernel`. A per-thread kernel places every barrier itself."""
        params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True)
        scratch = {name: plgpu.SMEM((words,), jnp.int32) for name, words in self.shared}
        return dict(scratch_types=scratch, compiler_params=params)

    def _run(self, refs: Sequence[jax.Ref], scratch: Mapping[str, jax.Ref]) -> None:
        sizes = self._sizes(refs)
        shared = {name: Shared(address_of(ref, writes=True)[0]) for name, ref in scratch.items()}
        member = lax.axis_index(CLUSTER_AXIS) if self.cluster > 1 else 0
        cta = Cta(lax.axis_index(GRID_AXIS), member, lanes.thread_index(), types.SimpleNamespace(**shared))
        self.body(cta, **self._operands(sizes, refs))

    def _sizes(self, refs: Sequence[jax.Ref]) -> list[Value]:
        return [address_of(ref, writes=False)[1] for ref in refs[: self.sizes]]

    def _operands(self, sizes: list[Value], refs: Sequence[jax.Ref]) -> dict[str, object]:
        """The launch's operands, as the body takes them."""
        starts = itertools.accumulate(map(self.count, ACCESSES), initial=self.sizes)
        unused: dict[Access, Iterator[jax.Ref]] = {x: iter(refs[i:]) for x, i in zip(ACCESSES, starts, strict=False)}

        def operand(leaf: object) -> object:
            if isinstance(leaf, Layout):
                return self._array(leaf, next(unused[leaf.access]), sizes)
            return sizes[leaf.index] if isinstance(leaf, Passed) else leaf

        return self.tree.unflatten(map(operand, self.leaves))

    def _array(self, layout: Layout, ref: jax.Ref, sizes: list[Value]) -> object:
        base = Pointer(*address_of(ref, writes=layout.access != "read"))
        return Global(base, layout.dtype, resolve(layout.shape, sizes), resolve(layout.strides, sizes), layout.aligned)


def resolve[T](numbers: Sequence[int | Passed], sizes: Sequence[T]) -> tuple[int | T, ...]:
    return tuple(sizes[x.index] if isinstance(x, Passed) else x for x in numbers)
