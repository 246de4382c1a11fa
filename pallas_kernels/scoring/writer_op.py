"""What the formats' ops that store keys or prepare queries share: their arguments, checks and launches."""

import math
from collections.abc import Sequence

import jax

from pallas_kernels import axes, checks, scalars
from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.op import Empty, arguments
from pallas_kernels.records import KeyCache, LayerNorm, LeadingRope, RmsNorm, Rope
from pallas_kernels.scoring import batch, pages, repeats
from pallas_kernels.scoring.format import Encoder, KeyFormat
from pallas_kernels.scoring.query_writer import prepare_queries
from pallas_kernels.scoring.vectors import HEAD_DIM, AnyNorm, AnyRope
from pallas_kernels.scoring.writer import store_keys

AXES = axes.vectors("slots", "rope.positions") | {"layer": 0}
QUERY_AXES = {"weights": 2, "rope.positions": 1}
_MOST_VECTORS = 2**30
_KEYS_PER_LAUNCH = batch.MOST_CTAS * batch.MOST_EACH
"""Every CTA looks for repeats among all later keys of its launch, so there must be few."""

type Pair = tuple[Buffer, Buffer]


@arguments
class StoreKeys[A]:
    cache: KeyCache[A]
    keys: A
    slots: A
    rope: AnyRope[A] | None
    norm: AnyNorm[A] | None
    skip_slot: int | None
    distinct: bool
    layer: int | A | None


@arguments
class PrepareQueries[A]:
    q: A
    weights: A
    rope: AnyRope[A] | None
    weight_scale: float


def check_vectors(name: str, x: object, *leading: int | str) -> tuple[int, ...]:
    """Returns the leading sizes."""
    shape = checks.array(name, x, checks.FLOATS, *leading, HEAD_DIM).shape[:-1]
    if not jax.export.is_symbolic_dim(count := math.prod(shape)) and count > _MOST_VECTORS:
        raise ValueError(f"{name} must hold at most {_MOST_VECTORS} vectors, got {count}")
    return shape


def check_rope(rope: AnyRope[Buffer] | None, tokens: int, kinds: Sequence[type] = (Rope,)) -> None:
    checks.record("rope", rope, *kinds)
    assert rope
    angles = (32, 2) if isinstance(rope, Rope) and getattr(rope.table, "ndim", 0) == 3 else (64,)
    table = checks.array("rope.table", rope.table, checks.WIDEST_FIRST, "positions", *angles)
    if not table.shape[0]:
        raise ValueError("rope.table must have at least one position, got none")
    checks.array("rope.positions", rope.positions, checks.INDEX, tokens)
    if isinstance(rope, LeadingRope):
        checks.flag("rope.interleaved", rope.interleaved)
    else:
        checks.integer("rope.ratio", rope.ratio, 1, 128)


def check(
    call: StoreKeys[Buffer], key_format: KeyFormat, ropes: Sequence[type] = (Rope,), norms: Sequence[type] = (RmsNorm,)
) -> None:
    for name, x in pages.check(call.cache, call.layer, key_format).items():
        checks.distinct(name, x)
    (count,) = check_vectors("keys", call.keys, "keys")
    checks.array("slots", call.slots, checks.INDEX, count)
    checks.flag("distinct", call.distinct)
    if call.skip_slot is not None:
        checks.integer("skip_slot", call.skip_slot, 0, 2**30)
    if call.rope is not None:
        check_rope(call.rope, count, ropes)
    if call.norm is not None:
        checks.record("norm", call.norm, *norms)
        checks.array("norm.weight", call.norm.weight, checks.FLOATS, HEAD_DIM)
        checks.number("norm.eps", call.norm.eps, 1)
        if isinstance(call.norm, LayerNorm):
            checks.optional("norm.bias", call.norm.bias, checks.FLOATS, HEAD_DIM)


def launch(launcher: Launcher, call: StoreKeys[Buffer], key_format: KeyFormat, encoder: Encoder) -> None:
    cache, count = pages.operand(call.cache, call.layer, key_format), call.keys.shape[0]
    resources = Resources(batch.THREADS, shared={} if call.distinct else repeats.SHARED_WORDS)
    for turn in range(-(-count // _KEYS_PER_LAUNCH)):
        keys, grid = batch.divide(
            turn * _KEYS_PER_LAUNCH, min((turn + 1) * _KEYS_PER_LAUNCH, count), encoder.most_lanes
        )
        kernel = bind(
            store_keys,
            cache=cache,
            layer=scalars.operand(call.layer),
            keys=call.keys,
            slots=call.slots,
            skip_slot=None if call.skip_slot is None else Size(call.skip_slot),
            rope=call.rope,
            norm=call.norm,
            encoder=encoder,
            distinct=call.distinct,
            batch=keys,
        )
        launcher.per_thread(kernel, resources, grid=grid, updates=jax.tree.leaves(cache))
    jax.tree.leaves(call.cache)[0].handle = cache.pages.handle  # The pages may be another view of it.


def check_queries(call: PrepareQueries[Buffer], out: Pair | None, dtypes: tuple[str, str]) -> int:
    """All but `rope`. `dtypes` are those of the results. Returns the number of rows."""
    rows, heads = check_vectors("q", call.q, "rows", "heads")
    checks.array("weights", call.weights, checks.FLOATS, rows, heads)
    checks.number("weight_scale", call.weight_scale, 1)
    if out is not None:
        checks.pair("out", out, "(q, weights)")
        checks.output("out[0]", out[0], dtypes[0], rows, heads, HEAD_DIM, exact=True)
        checks.output("out[1]", out[1], dtypes[1], rows, heads, exact=True)
    return rows


def new_queries(empty: Empty, call: PrepareQueries[Buffer], dtypes: tuple[str, str]) -> Pair:
    return empty(call.q.shape, dtypes[0]), empty(call.q.shape[:2], dtypes[1])


def query_rows(call: PrepareQueries[Buffer]) -> axes.RowAxes:
    return axes.RowAxes(axes.leading("q", "weights", "rope.positions"))


def launch_queries(launcher: Launcher, call: PrepareQueries[Buffer], encoder: Encoder, out: Pair) -> None:
    checks.aligned("out[0]", out[0])
    if count := math.prod(call.q.shape[:2]):
        vectors, grid = batch.divide(0, count, encoder.most_lanes)
        kernel = bind(
            prepare_queries, q=call.q, weights=call.weights, rope=call.rope, weight_scale=float(call.weight_scale),
            encoder=encoder, out=out, batch=vectors,
        )  # fmt: skip
        launcher.per_thread(kernel, Resources(batch.THREADS), grid=grid, writes=out)
