"""The FP8 ops: their arguments, checks and launches."""

import math

from pallas_kernels import checks, reference
from pallas_kernels.axes import RowAxes, leading
from pallas_kernels.fp8 import kernels
from pallas_kernels.fp8.format import FP8
from pallas_kernels.fp8.quantiser import Quantiser
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.op import Empty, Op, arguments, no_results
from pallas_kernels.records import Fp8Cache, Keys, LayerNorm, LeadingRope, RmsNorm, Rope
from pallas_kernels.scoring import batch, writer_op
from pallas_kernels.scoring.vectors import HEAD_DIM, AnyRope

type _Pair = tuple[Buffer, Buffer]
_ROPES, _NORMS = (LeadingRope, Rope), (LayerNorm, RmsNorm)


@arguments
class StoreFp8Keys[A](writer_op.StoreKeys[A]):
    hadamard: bool
    round_scale: bool
    fused: bool


@arguments
class PrepareQueries[A]:
    q: A
    weights: A
    rope: AnyRope[A] | None
    weight_scale: float
    hadamard: bool
    round_scale: bool
    fused: bool


def _quantiser(call: StoreFp8Keys[Buffer] | PrepareQueries[Buffer]) -> Quantiser:
    for name in ("hadamard", "round_scale", "fused"):
        checks.flag(name, getattr(call, name))
    return Quantiser(call.hadamard, call.round_scale, call.fused)


# ---- store_fp8_keys


def _check_store(call: StoreFp8Keys[Buffer], out: None) -> None:
    checks.record("cache", call.cache, Fp8Cache, Keys)
    writer_op.check(call, FP8, _ROPES, _NORMS)
    if isinstance(call.cache, Keys) and (call.cache.values.dtype != FP8.dtype or call.cache.scales is None):
        raise ValueError("cache must hold float8_e4m3fn values with their scales; write bfloat16 keys by indexing")
    _quantiser(call)


def _launch_store(launcher: Launcher, call: StoreFp8Keys[Buffer], out: None) -> None:
    writer_op.launch(launcher, call, FP8, _quantiser(call))


STORE_FP8_KEYS: Op[StoreFp8Keys] = Op.of(
    "store_fp8_keys", StoreFp8Keys, _check_store, no_results, _launch_store, reference.store_fp8_keys,
    updates="cache", axes=writer_op.AXES,
)  # fmt: skip

# ---- prepare_fp8_queries


def _check_queries(call: PrepareQueries[Buffer], out: _Pair | None) -> None:
    rows, heads = writer_op.check_vectors("q", call.q, "rows", "heads")
    checks.array("weights", call.weights, checks.FLOATS, rows, heads)
    if call.rope is not None:
        writer_op.check_rope(call.rope, rows, _ROPES)
    checks.number("weight_scale", call.weight_scale, 1)
    _quantiser(call)
    if out is not None:
        checks.pair("out", out, "(q, weights)")
        checks.output("out[0]", out[0], "float8_e4m3fn", rows, heads, HEAD_DIM, exact=True)
        checks.output("out[1]", out[1], "float32", rows, heads, exact=True)


def _queries(empty: Empty, call: PrepareQueries[Buffer]) -> _Pair:
    return empty(call.q.shape, FP8.dtype), empty(call.q.shape[:2], "float32")


def _launch_queries(launcher: Launcher, call: PrepareQueries[Buffer], out: _Pair) -> None:
    checks.aligned("out[0]", out[0])
    if count := math.prod(call.q.shape[:2]):
        vectors, grid = batch.divide(0, count, (quantiser := _quantiser(call)).most_lanes)
        kernel = bind(
            kernels.quantize_queries, q=call.q, weights=call.weights, rope=call.rope,
            weight_scale=float(call.weight_scale), quantiser=quantiser, out=out, batch=vectors,
        )  # fmt: skip
        launcher.per_thread(kernel, Resources(batch.THREADS), grid=grid, writes=out)


PREPARE_FP8_QUERIES: Op[PrepareQueries] = Op.of(
    "prepare_fp8_queries", PrepareQueries, _check_queries, _queries, _launch_queries, reference.prepare_fp8_queries,
    axes={"weights": 2, "rope.positions": 1}, row_axes=lambda _: RowAxes(leading("q", "weights", "rope.positions")),
)  # fmt: skip
