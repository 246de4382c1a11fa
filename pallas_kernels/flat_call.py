"""A checked call of an op, as a function from a list of JAX arrays to another. That is how JAX's rules see it."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax.typing import DTypeLike

from pallas_kernels import axes, source
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.jax_launcher import JaxLauncher
from pallas_kernels.op import Implementation, Op, returned
from pallas_kernels.targets import Target

type Arrays = Sequence[jax.Array]


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DTypeLike: ...


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """`axes.RowAxes` by operand, with None for one that has no rows. Axes that `vmap` has added do not count."""

    operands: tuple[int | None, ...]
    results: int
    count: int
    together: int


def _buffers(op: Op, given: dict[str, Any]) -> dict[str, Any]:
    as_buffer = lambda x: Buffer.dense(x.shape, x.dtype, x) if hasattr(x, "shape") else x  # noqa: E731
    return axes.merge(op.axes, jax.tree.map(as_buffer, given))


@dataclasses.dataclass(frozen=True, repr=False)
class FlatCall:
    op: Op
    implementation: Implementation
    target: Target | None
    """The GPU of the arrays or of JAX's default device, if any."""
    tree: Any
    statics: tuple[tuple[type, object] | None, ...]
    """The leaves of the arguments, with None for each operand."""
    rows: RowLayout | None
    mapped: tuple[tuple[bool, ...], ...] = ()
    """For each surrounding `vmap`, the outermost first: which operands have its axis. All results do, in front."""

    def __repr__(self) -> str:
        return f"{self.op.name}(implementation={self.implementation!r})"

    def fingerprint(self) -> str:
        """The same in every process that runs the same source."""
        parts = source.digest(), self, self.target, self.tree, self.statics, self.mapped
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @classmethod
    def checked(
        cls, op: Op, implementation: Implementation, target: Target | None, given: dict[str, Any]
    ) -> tuple["FlatCall", Arrays, Any]:
        """Also returns the operands, and the structure of the results."""
        op.check(**(buffers := _buffers(op, given)), out=None)
        leaves, tree = jax.tree.flatten_with_path(buffers)
        statics = tuple(None if isinstance(x, Buffer) else (type(x), x) for _, x in leaves)
        named = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
        named = {name: x for name, x in named.items() if isinstance(x, Buffer)}
        shapes, layout = {name: x.shape for name, x in named.items()}, None
        if rows := op.row_axes(**buffers):
            layout = RowLayout(tuple(map(rows.arguments.get, named)), rows.results, rows.count, rows.together)
            if rows.count > 1:  # A vector with an element for each row gets the rows' axes.
                of_rows = shapes[next(iter(rows.arguments))][: rows.count]
                shapes |= {name: of_rows for name, x in named.items() if name in rows.arguments and x.ndim == 1}
        call = cls(op, implementation, target, tree, statics, layout)
        operands = [x.handle.reshape(shapes[name]) for name, x in named.items()]
        return call, operands, jax.tree.structure(call._described(operands))

    def _given(self, operands: Sequence[Shaped]) -> dict[str, Any]:
        remaining = iter(operands)
        return dict(self.tree.unflatten([next(remaining) if x is None else x[1] for x in self.statics]))

    def _described(self, operands: Sequence[Shaped]) -> Any:
        buffers = _buffers(self.op, self._given(operands))
        return returned(self.op.results(Buffer.dense, **buffers), buffers.get(self.op.updates))

    def mapped_axes(self, operand: int) -> int:
        return sum(level[operand] for level in self.mapped)

    def result_types(self, operands: Sequence[Shaped]) -> list[jax.ShapeDtypeStruct]:
        sizes = []
        for level in self.mapped:
            sizes.append(operands[level.index(True)].shape[0])
            operands = [jax.ShapeDtypeStruct(x.shape[has:], x.dtype) for x, has in zip(operands, level, strict=True)]
        return [jax.ShapeDtypeStruct((*sizes, *x.shape), x.dtype) for x in jax.tree.leaves(self._described(operands))]

    def without_outer_map(self) -> "FlatCall":
        return dataclasses.replace(self, mapped=self.mapped[1:])

    def reference(self, operands: Arrays) -> Arrays:
        if self.mapped:
            in_axes = [0 if has else None for has in self.mapped[0]]
            return jax.vmap(self.without_outer_map().reference, (in_axes,))(list(operands))
        return jax.tree.leaves(self.op.reference(**axes.merge(self.op.axes, self._given(operands))))

    def launch(self, target: Target, operands: Arrays) -> Arrays:
        """For fixed shapes, and no `vmap`."""
        launcher = JaxLauncher(target.device, target.interpreted)
        buffers = _buffers(self.op, axes.merge(self.op.axes, self._given(operands)))
        out = self.op.launch_into(launcher, **buffers, out=None)
        return list(map(launcher.result, jax.tree.leaves(returned(out, buffers.get(self.op.updates)))))
