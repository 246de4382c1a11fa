"""`fp4_scores`: its check and its launch."""

from typing import Any

from pallas_kernels import checks, reference, tables
from pallas_kernels.fp4.context import BLOCK
from pallas_kernels.fp4.inputs import AXES, Inputs, check_candidates
from pallas_kernels.gpu.kernel import Buffer, Launcher
from pallas_kernels.op import Empty, Op


def _columns(table: Any, candidates: Buffer | None) -> int:
    return tables.capacity(table) if candidates is None else BLOCK * candidates.shape[1]


def _check_scores(candidates: Any, fill: Any, out: Any, **inputs: Any) -> None:
    rows = Inputs(**inputs).check()
    if candidates is not None:
        check_candidates(candidates, rows)
    checks.flag("fill", fill)
    checks.output("out", out, "float32", rows, _columns(inputs["table"], candidates), exact=True)


def _launch_scores(launcher: Launcher, candidates: Buffer | None, fill: bool, out: Buffer, **rest: Any) -> None:
    inputs = Inputs(**rest)
    inputs.score(launcher, inputs.context(candidates), out, fill=fill and candidates is None)


def _scores(empty: Empty, /, q: Any, table: Any, candidates: Any, **_: Any) -> Any:
    return empty((q.shape[0], _columns(table, candidates)), "float32")


FP4_SCORES = Op("fp4_scores", _check_scores, _scores, _launch_scores, reference.fp4_scores, axes=AXES)
