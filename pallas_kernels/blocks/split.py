"""`select_blocks` over several ranks: whether to split, and the steps between the collectives.

The checks and the choice depend only on what all ranks share, and precede the first collective.
"""

from typing import Any

from pallas_kernels import checks, tables
from pallas_kernels.blocks import config, merge, op
from pallas_kernels.blocks.inputs import Inputs, check_heads, check_world
from pallas_kernels.blocks.shard import DIM
from pallas_kernels.op import Frontend, Op
from pallas_kernels.ranks import Ranks

_BYTES_PER_US = 3.0e6
_USUAL_LENGTH = 131072


def _overhead_us(world: int) -> float:
    """Two collectives, as SGLang measured them between H200s at 4 and 8 ranks, and one more kernel."""
    return (45 if world > 4 else 36) + 3


def _pays(inputs: Inputs, world: int, heads: int, expected_length: int | None) -> bool:
    """Whether the reads that splitting saves take longer than what it adds."""
    length = min(tables.capacity(inputs.table), expected_length or _USUAL_LENGTH)
    scan_us = length * DIM * inputs.keys.dtype.itemsize / _BYTES_PER_US
    whole, split = (inputs.key_reads(n) * scan_us for n in (inputs.q.shape[1], heads))
    return bool(whole - split / world > _overhead_us(world))


def _splits(ranks: Ranks, split: Any, replicas: Any, expected_length: Any, k: Any, out: Any, **rest: Any) -> bool:
    op.SELECT_BLOCKS.check(k=k, out=out, **rest)
    check_world(ranks.rank if isinstance(ranks.rank, int) else 0, ranks.world, replicas)
    if expected_length is not None:
        checks.integer("expected_length", expected_length, 1, checks.MAX_WIDTH)
    inputs = Inputs(**rest)
    heads = inputs.q.shape[1] * ranks.world // replicas
    if split is None:
        fits = ranks.world * k <= merge.MAX_CANDIDATES and heads <= config.MAX_QUERIES
        split = fits and _pays(inputs, ranks.world, heads, expected_length)
    checks.flag("split", split)
    if split:
        checks.aligned("keys", inputs.pool())
        op.check_merged("k", ranks.world, k)
        check_heads("q", heads)
    return bool(split and inputs.rows)


def select_blocks(
    frontend: Frontend,
    whole: Op,
    ranks: Ranks | None,
    /,
    split: Any,
    replicas: Any,
    expected_length: Any,
    **arguments: Any,
) -> Any:
    if ranks is None and (split or replicas != 1):
        raise ValueError(f"{'split' if split else 'replicas'} needs ranks: pass axis_name, or group from torch")
    if ranks is None or not _splits(ranks, split, replicas, expected_length, **frontend.describe(whole, arguments)):
        return frontend.call(whole, **arguments)
    q, k, out = arguments.pop("q"), arguments.pop("k"), arguments.pop("out")
    place = dict(rank=ranks.rank, world=ranks.world, replicas=replicas, out=None)
    scores = frontend.call(op.BLOCK_SCORES, q=ranks.all_gather(q), skip_up_to=k, **place, **arguments)
    best = frontend.call(op.LOCAL_BEST_BLOCKS, scores=scores, k=k, **place)
    return frontend.call(op.MERGE_BEST_BLOCKS, candidates=ranks.all_to_all(best), out=out)
