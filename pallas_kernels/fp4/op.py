"""The FP4 ops: their arguments, checks and launches."""

import math
from functools import partial

from pallas_kernels import checks, reference
from pallas_kernels.axes import RowAxes, leading
from pallas_kernels.fp4 import kernels
from pallas_kernels.fp4.format import FP4, PAYLOAD_BYTES
from pallas_kernels.fp4.quantiser import Quantiser, Ties
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.op import Empty, Op, arguments, no_results
from pallas_kernels.records import Fp8Cache, Keys
from pallas_kernels.scoring import batch, writer_op
from pallas_kernels.scoring import op as scoring
from pallas_kernels.scoring.format import SCALE_BYTES
from pallas_kernels.scoring.vectors import HEAD_DIM
from pallas_kernels.scoring.writer_op import Pair
from pallas_kernels.scoring.writer_op import PrepareQueries as PrepareQueries


def _leading(x: object) -> tuple[int, ...]:
    return x.shape[:-1] if isinstance(x, Buffer) else ()


def _check_cache(cache: object, instead: str) -> None:
    if isinstance(cache, Fp8Cache | Keys):
        raise TypeError(f"cache must be an array of FP4 pages, got {type(cache).__name__}; use {instead} for that")


def _check_ties(ties: object) -> None:
    if ties not in ("even", "zero"):
        raise ValueError(f"ties must be 'even' or 'zero', got {ties!r}")


# ---- quantize_fp4


@arguments
class Quantize[A]:
    x: A
    ties: Ties


def _check_quantize(call: Quantize[Buffer], out: Pair | None) -> None:
    writer_op.check_vectors("x", call.x, *_leading(call.x))
    _check_ties(call.ties)


def _codes(empty: Empty, call: Quantize[Buffer]) -> Pair:
    leading = call.x.shape[:-1]
    return empty((*leading, PAYLOAD_BYTES), "uint8"), empty((*leading, SCALE_BYTES), "uint8")


def _launch_quantize(launcher: Launcher, call: Quantize[Buffer], out: Pair) -> None:
    if count := math.prod(call.x.shape[:-1]):
        (payload, scales), (vectors, grid), quantiser = out, batch.divide(0, count), Quantiser(call.ties)
        kernel = bind(kernels.quantize, x=call.x, payload=payload, scales=scales, quantiser=quantiser, batch=vectors)
        launcher.per_thread(kernel, Resources(batch.THREADS), grid=grid, writes=out)


QUANTIZE_FP4: Op[Quantize] = Op.of(
    "quantize_fp4", Quantize, _check_quantize, _codes, _launch_quantize, reference.quantize_fp4,
    row_axes=lambda call: RowAxes(leading("x"), count=call.x.ndim - 1),
)  # fmt: skip

# ---- dequantize_fp4


@arguments
class Dequantize[A]:
    payload: A
    scales: A


def _check_dequantize(call: Dequantize[Buffer], out: Buffer | None) -> None:
    checks.array("payload", call.payload, ["uint8"], *_leading(call.payload), PAYLOAD_BYTES)
    checks.array("scales", call.scales, ["uint8"], *_leading(call.payload), SCALE_BYTES)


def _values(empty: Empty, call: Dequantize[Buffer]) -> Buffer:
    return empty((*call.payload.shape[:-1], HEAD_DIM), "bfloat16")


DEQUANTIZE_FP4: Op[Dequantize] = Op.of(
    "dequantize_fp4", Dequantize, _check_dequantize, _values, None, reference.dequantize_fp4,
    row_axes=lambda call: RowAxes(leading("payload", "scales"), count=call.payload.ndim - 1),
)  # fmt: skip

# ---- store_fp4_keys


@arguments
class StoreFp4Keys[A](writer_op.StoreKeys[A]):
    ties: Ties


def _check_store(call: StoreFp4Keys[Buffer], out: None) -> None:
    _check_cache(call.cache, "store_fp8_keys")
    writer_op.check(call, FP4)
    _check_ties(call.ties)


def _launch_store(launcher: Launcher, call: StoreFp4Keys[Buffer], out: None) -> None:
    writer_op.launch(launcher, call, FP4, Quantiser(call.ties))


STORE_FP4_KEYS: Op[StoreFp4Keys] = Op.of(
    "store_fp4_keys", StoreFp4Keys, _check_store, no_results, _launch_store, reference.store_fp4_keys,
    updates="cache", axes=writer_op.AXES,
)  # fmt: skip

# ---- prepare_fp4_queries


_QUERY_TYPES = "bfloat16", "bfloat16"


def _check_queries(call: PrepareQueries[Buffer], out: Pair | None) -> None:
    writer_op.check_rope(call.rope, writer_op.check_queries(call, out, _QUERY_TYPES))


def _launch_queries(launcher: Launcher, call: PrepareQueries[Buffer], out: Pair) -> None:
    writer_op.launch_queries(launcher, call, Quantiser("even"), out)


PREPARE_FP4_QUERIES: Op[PrepareQueries] = Op.of(
    "prepare_fp4_queries", PrepareQueries, _check_queries, partial(writer_op.new_queries, dtypes=_QUERY_TYPES),
    _launch_queries, reference.prepare_fp4_queries, axes=writer_op.QUERY_AXES, row_axes=writer_op.query_rows,
)  # fmt: skip

# ---- fp4_scores


def _check_scores(call: scoring.Scores[Buffer], out: Buffer | None) -> None:
    _check_cache(call.cache, "index_scores")
    scoring.check_scores(call, FP4, out)


def _launch_scores(launcher: Launcher, call: scoring.Scores[Buffer], out: Buffer) -> None:
    scoring.launch_scores(launcher, call, FP4, out)


FP4_SCORES: Op[scoring.Scores] = Op.of(
    "fp4_scores", scoring.Scores, _check_scores, scoring.new_scores, _launch_scores, reference.fp4_scores,
    axes=scoring.AXES, row_axes=scoring.row_axes,
)  # fmt: skip
