"""The FP8 ops: their arguments, checks and launches."""

from functools import partial

from pallas_kernels import checks, reference
from pallas_kernels.fp8.format import FP8
from pallas_kernels.fp8.quantiser import Quantiser
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.op import Op, arguments, no_results
from pallas_kernels.records import Fp8Cache, Keys, LayerNorm, LeadingRope, RmsNorm, Rope
from pallas_kernels.scoring import writer_op
from pallas_kernels.scoring.writer_op import Pair

_QUERY_TYPES = "float8_e4m3fn", "float32"
_ROPES, _NORMS = (LeadingRope, Rope), (LayerNorm, RmsNorm)


@arguments
class StoreFp8Keys[A](writer_op.StoreKeys[A]):
    hadamard: bool
    round_scale: bool
    fused: bool


@arguments
class PrepareQueries[A](writer_op.PrepareQueries[A]):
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


def _check_queries(call: PrepareQueries[Buffer], out: Pair | None) -> None:
    rows = writer_op.check_queries(call, out, _QUERY_TYPES)
    if call.rope is not None:
        writer_op.check_rope(call.rope, rows, _ROPES)
    _quantiser(call)


def _launch_queries(launcher: Launcher, call: PrepareQueries[Buffer], out: Pair) -> None:
    writer_op.launch_queries(launcher, call, _quantiser(call), out)


PREPARE_FP8_QUERIES: Op[PrepareQueries] = Op.of(
    "prepare_fp8_queries", PrepareQueries, _check_queries, partial(writer_op.new_queries, dtypes=_QUERY_TYPES),
    _launch_queries, reference.prepare_fp8_queries, axes=writer_op.QUERY_AXES, row_axes=writer_op.query_rows,
)  # fmt: skip
