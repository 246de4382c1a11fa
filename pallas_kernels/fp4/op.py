"""The FP4 ops: their checks and launches."""

from typing import Any

from pallas_kernels import checks, reference, tables
from pallas_kernels.fp4.context import BLOCK
from pallas_kernels.fp4.decode import HEAD_DIM
from pallas_kernels.fp4.inputs import Inputs, check_cache, check_candidates
from pallas_kernels.gpu.kernel import Buffer, Launcher
from pallas_kernels.op import Op


def _columns(table: Any, candidates: Buffer | None) -> int:
    return int(tables.capacity(table)) if candidates is None else BLOCK * candidates.shape[1]


def _check_scores(candidates: Any, fill: Any, out: Any, **inputs: Any) -> None:
    rows = Inputs(**inputs).check()
    if candidates is not None:
        check_candidates(candidates, rows)
    checks.flag("fill", fill)
    checks.output("out", out, "float32", rows, _columns(inputs["table"], candidates), exact=True)


def _launch_scores(
    launcher: Launcher, candidates: Buffer | None, fill: bool, out: Buffer | None, **rest: Any
) -> Buffer:
    inputs = Inputs(**rest)
    out = out or launcher.empty((inputs.rows, _columns(inputs.table, candidates)), "float32")
    inputs.score(launcher, inputs.context(candidates), out, fill=fill and candidates is None)
    return out


def _leading(x: Any) -> tuple[int, ...]:
    return x.shape[:-1] if isinstance(x, Buffer) else ()


def _check_ties(ties: Any) -> None:
    if ties not in ("even", "zero"):
        raise ValueError(f"ties must be 'even' or 'zero', got {ties!r}")


def _check_quantize(x: Any, ties: Any, out: None) -> None:
    checks.array("x", x, ["bfloat16", "float16", "float32"], *_leading(x), HEAD_DIM)
    _check_ties(ties)


def _check_dequantize(payload: Any, scales: Any, out: None) -> None:
    checks.array("payload", payload, ["uint8"], *_leading(payload), HEAD_DIM // 2)
    checks.array("scales", scales, ["uint8"], *_leading(payload), 4)


def _check_store(cache: Any, keys: Any, slots: Any, ties: Any, skip_slot: Any, layer: Any, out: None) -> None:
    check_cache(cache, layer)
    count = checks.array("keys", keys, ["bfloat16", "float16", "float32"], "keys", HEAD_DIM).shape[0]
    checks.array("slots", slots, checks.INDEX, count)
    _check_ties(ties)
    if skip_slot is not None:
        checks.integer("skip_slot", skip_slot, 0, 2**30)


FP4_SCORES = Op("fp4_scores", _check_scores, _launch_scores, reference.fp4_scores)
QUANTIZE_FP4 = Op("quantize_fp4", _check_quantize, None, reference.quantize_fp4)
DEQUANTIZE_FP4 = Op("dequantize_fp4", _check_dequantize, None, reference.dequantize_fp4)
STORE_FP4_KEYS = Op("store_fp4_keys", _check_store, None, reference.store_fp4_keys, updates="cache")
