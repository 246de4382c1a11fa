"""The ops that quantise: their checks and launches."""

import math
from typing import Any

from pallas_kernels import axes, checks, reference, scalars
from pallas_kernels.fp4 import repeats, writer
from pallas_kernels.fp4.context import SLOT_BYTES
from pallas_kernels.fp4.decode import HEAD_DIM
from pallas_kernels.fp4.inputs import check_cache, check_pages
from pallas_kernels.gpu.kernel import Buffer, Launcher, Size
from pallas_kernels.op import Empty, Op, no_results
from pallas_kernels.records import RmsNorm, Rope

_MOST_VECTORS = 2**30


def _leading(x: Any) -> tuple[int, ...]:
    return x.shape[:-1] if isinstance(x, Buffer) else ()


def _check_vectors(name: str, x: Any, *leading: int | str) -> tuple[int, ...]:
    shape = checks.array(name, x, checks.FLOATS, *leading, HEAD_DIM).shape[:-1]
    if math.prod(shape) > _MOST_VECTORS:
        raise ValueError(f"{name} must hold at most {_MOST_VECTORS} vectors, got {math.prod(shape)}")
    return shape


def _check_ties(ties: Any) -> None:
    if ties not in ("even", "zero"):
        raise ValueError(f"ties must be 'even' or 'zero', got {ties!r}")


def _check_rope(rope: Any, tokens: int) -> None:
    checks.record("rope", rope, Rope)
    angles = (32, 2) if isinstance(rope.table, Buffer) and rope.table.ndim == 3 else (64,)
    table = checks.array("rope.table", rope.table, ["float32", "bfloat16", "float16"], "positions", *angles)
    if not table.shape[0]:
        raise ValueError("rope.table must have at least one position, got none")
    checks.array("rope.positions", rope.positions, checks.INDEX, tokens)
    checks.integer("rope.ratio", rope.ratio, 1, 128)


def _check_quantize(x: Any, ties: Any, out: None) -> None:
    _check_vectors("x", x, *_leading(x))
    _check_ties(ties)


def _launch_quantize(launcher: Launcher, x: Buffer, ties: str, out: tuple[Buffer, Buffer]) -> None:
    operands = dict(x=x, payload=out[0], scales=out[1], ties=ties)
    writer.launch(launcher, writer.quantize, 0, math.prod(x.shape[:-1]), operands, writes=out)


def _check_dequantize(payload: Any, scales: Any, out: None) -> None:
    checks.array("payload", payload, ["uint8"], *_leading(payload), HEAD_DIM // 2)
    checks.array("scales", scales, ["uint8"], *_leading(payload), 4)


def _check_store(
    cache: Any,
    keys: Any,
    slots: Any,
    ties: Any,
    rope: Any,
    norm: Any,
    skip_slot: Any,
    distinct: Any,
    layer: Any,
    out: None,
) -> None:
    checks.distinct("cache", check_cache(cache, layer))
    (count,) = _check_vectors("keys", keys, "keys")
    checks.array("slots", slots, checks.INDEX, count)
    _check_ties(ties)
    checks.flag("distinct", distinct)
    if skip_slot is not None:
        checks.integer("skip_slot", skip_slot, 0, 2**30)
    if rope is not None:
        _check_rope(rope, count)
    if norm is not None:
        checks.record("norm", norm, RmsNorm)
        checks.array("norm.weight", norm.weight, checks.FLOATS, HEAD_DIM)
        checks.number("norm.eps", norm.eps, 1)


def _launch_store(
    launcher: Launcher, cache: Buffer, keys: Buffer, skip_slot: int | None, layer: Any, out: None, **rest: Any
) -> None:
    operands = dict(
        cache=(pages := check_pages(cache, layer)),
        page_size=pages.shape[-1] // SLOT_BYTES,
        layer=scalars.operand(layer),
        keys=keys,
        skip_slot=None if skip_slot is None else Size(skip_slot),
        **rest,
    )
    shared = {} if rest["distinct"] else repeats.SHARED_WORDS
    for run in writer.searchable(keys.shape[0]):
        writer.launch(launcher, writer.store_keys, *run, operands, updates=[pages], shared=shared)
    cache.handle = pages.handle


def _check_queries(q: Any, weights: Any, rope: Any, weight_scale: Any, out: Any) -> None:
    rows, heads = _check_vectors("q", q, "rows", "heads")
    checks.array("weights", weights, checks.FLOATS, rows, heads)
    _check_rope(rope, rows)
    checks.number("weight_scale", weight_scale, 1)
    if out is not None:
        checks.pair("out", out, "(q, weights)")
        checks.output("out[0]", out[0], "bfloat16", rows, heads, HEAD_DIM, exact=True)
        checks.output("out[1]", out[1], "bfloat16", rows, heads, exact=True)


def _launch_queries(launcher: Launcher, q: Buffer, weight_scale: float, out: Any, **rest: Any) -> None:
    checks.aligned("out[0]", out[0])
    operands = dict(q=q, weight_scale=float(weight_scale), out=out, **rest)
    writer.launch(launcher, writer.prepare_queries, 0, math.prod(q.shape[:2]), operands, writes=out)


def _codes(empty: Empty, /, x: Any, **_: Any) -> Any:
    return empty((*x.shape[:-1], HEAD_DIM // 2), "uint8"), empty((*x.shape[:-1], 4), "uint8")


def _values(empty: Empty, /, payload: Any, **_: Any) -> Any:
    return empty((*payload.shape[:-1], HEAD_DIM), "bfloat16")


def _queries(empty: Empty, /, q: Any, **_: Any) -> Any:
    return empty(q.shape, "bfloat16"), empty(q.shape[:2], "bfloat16")


QUANTIZE_FP4 = Op("quantize_fp4", _check_quantize, _codes, _launch_quantize, reference.quantize_fp4)
DEQUANTIZE_FP4 = Op("dequantize_fp4", _check_dequantize, _values, None, reference.dequantize_fp4)
STORE_FP4_KEYS = Op(
    "store_fp4_keys",
    _check_store,
    no_results,
    _launch_store,
    reference.store_fp4_keys,
    updates="cache",
    axes=axes.vectors("slots", "rope.positions") | {"layer": 0},
)
PREPARE_FP4_QUERIES = Op(
    "prepare_fp4_queries",
    _check_queries,
    _queries,
    _launch_queries,
    reference.prepare_fp4_queries,
    axes={"weights": 2, "rope.positions": 1},
)
