"""Runs a call on arrays that are sharded over a mesh, outside `shard_map`.

Each device works on its own part of the "free" axes: the rows, and those that `vmap` has added. An array that is
sharded along any other axis is gathered first.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding, PartitionSpec

from pallas_kernels.flat_call import Arrays, FlatCall, Shaped
from pallas_kernels.gpu import unstable

type _Labels = tuple[str | None, ...]
"""For each axis of an array, a name if it is free. Axes of one name are sharded alike."""

_FIRST_ROWS = "rows0"


def _labels(call: FlatCall, operands: Sequence[Shaped]) -> tuple[list[_Labels], list[_Labels]]:
    """Of the operands and of the results."""

    def of(x: Shaped, levels: Sequence[bool], row_axis: int | None) -> _Labels:
        labels: list[str | None] = [f"map{i}" for i, has in enumerate(levels) if has]
        if call.rows and row_axis is not None:
            labels += [None] * row_axis + [f"rows{i}" for i in range(call.rows.count)]
        return *labels, *[None] * (len(x.shape) - len(labels))

    rows, everywhere = call.rows, [True] * len(call.mapped)
    return (
        [
            of(x, [level[i] for level in call.mapped], rows.operands[i] if rows else None)
            for i, x in enumerate(operands)
        ],
        [of(x, everywhere, rows.results if rows else None) for x in call.result_types(operands)],
    )


def _specs(
    call: FlatCall, operands: Sequence[Shaped], leaders: Iterable[tuple[Shaped, NamedSharding, _Labels]]
) -> tuple[list[PartitionSpec], list[PartitionSpec]]:
    """A free axis is sharded like the first of the leaders that shards it into whole parts."""
    labels, chosen = _labels(call, operands), dict[str | None, tuple[str, ...]]()
    for x, sharding, of_axes in leaders:
        for label, size, entry in zip(of_axes, x.shape, sharding.spec, strict=False):
            names = tuple(jax.tree.leaves(entry))
            unit = call.rows.together if call.rows and label == _FIRST_ROWS else 1
            is_whole = size % (unit * math.prod(sharding.mesh.shape[name] for name in names)) == 0
            if label and names and is_whole and set(names).isdisjoint(itertools.chain(*chosen.values())):
                chosen.setdefault(label, names)
    operand_specs, result_specs = ([PartitionSpec(*map(chosen.get, x)) for x in side] for side in labels)
    return operand_specs, result_specs


def by_types(call: FlatCall, operands: Arrays, run: Callable[[FlatCall, Arrays], Arrays]) -> Arrays:
    """For a mesh's explicit axes, whose shardings are part of the arrays' types."""
    types = list(map(jax.typeof, operands))
    mesh = next((x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return run(call, operands)
    leaders = zip(types, [x.sharding for x in types], _labels(call, types)[0], strict=True)
    in_specs, out_specs = _specs(call, types, leaders)
    locally = jax.shard_map(
        functools.partial(run, call), mesh=mesh, in_specs=(in_specs,), out_specs=out_specs,
        axis_names=frozenset(mesh.explicit_axes),
    )  # fmt: skip
    return list(locally(jax.reshard(list(operands), [NamedSharding(mesh, x) for x in in_specs])))


def by_compiler(call: FlatCall, run: Callable[[Arrays], Arrays], operands: Arrays) -> Arrays:
    """For automatic axes. The compiler chooses the shardings, and then asks for `run` on one device's shapes."""

    def placed(_: object, arguments: tuple[Sequence[Shaped]], results: Sequence[Any]) -> tuple[Any, ...]:
        """A result has every free axis, so the first one's sharding settles all."""
        tiles = unstable.as_named(results[0].sharding, results[0].ndim)
        specs = _specs(call, *arguments, [(results[0], tiles, _labels(call, *arguments)[1][0])])
        of_operands, of_results = ([tiles.update(spec=x) for x in side] for side in specs)
        return tiles.mesh, run, of_results, (of_operands,)

    others: list[str] = []

    def factor(label: str | None) -> str:
        if label is None:
            others.append(label := f"other{len(others)}")
        return label

    mappings = [tuple(ArrayMapping(*map(factor, x)) for x in side) for side in _labels(call, operands)]
    # This function only declares the results' types: `placed` supplies the one that runs.
    partitioned: Any = custom_partitioning(lambda xs: [lax.empty(x.shape, x.dtype) for x in call.result_types(xs)])
    partitioned.def_partition(placed, sharding_rule=SdyShardingRule(*mappings, need_replication_factors=tuple(others)))
    # JAX's compile cache sees nothing of `run`, so the program must say what that is.
    with set_xla_metadata(pallas_kernels=call.fingerprint()):
        return list(partitioned(list(operands)))
