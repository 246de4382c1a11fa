"""The indexer layers and `best_candidates`: their checks and launches."""

from typing import Any

from pallas_kernels import checks, reference
from pallas_kernels.fp4.context import BLOCK
from pallas_kernels.fp4.inputs import AXES, check_candidates
from pallas_kernels.gpu.kernel import Buffer, Launcher
from pallas_kernels.indexer import kernels
from pallas_kernels.indexer.layer import Layer
from pallas_kernels.op import Empty, Op
from pallas_kernels.records import Selection
from pallas_kernels.reference.indexer import for_rank
from pallas_kernels.topk import config, select
from pallas_kernels.topk.kernels import Windows
from pallas_kernels.topk.op import check_scores, check_selection, launch_maxima, new_selection


def _check_layer(out: Any, **arguments: Any) -> None:
    layer = Layer.of(**arguments)
    rows = layer.inputs.check()
    checks.integer("k", layer.k, 1, checks.MAX_K)
    if "candidates" in arguments:
        check_candidates(layer.candidates, rows)
        checks.flag("is_sorted", layer.is_sorted)
    layer.scratch.check(layer.memory_budget)
    check_selection(out, rows, layer.k)


def _check_source(num_candidates: Any, out: Any, **rest: Any) -> None:
    if out is not None:
        checks.pair("out", out, "(Selection, candidates)")
    _check_layer(out=out and out[0], **rest)
    checks.integer("num_candidates", num_candidates, 1, checks.MAX_K)
    checks.output("out[1]", out and out[1], "int32", rest["q"].shape[0], num_candidates)


def _launch_layer(launcher: Launcher, out: Selection, **arguments: Any) -> None:
    Layer.of(**arguments).launch(launcher, out)


def _launch_source(launcher: Launcher, out: Any, **arguments: Any) -> None:
    Layer.of(**arguments).launch(launcher, *out)


def _check_best(scores: Any, lengths: Any, num_candidates: Any, out: Any) -> None:
    rows = check_scores(scores)
    checks.array("lengths", lengths, checks.INDEX, rows)
    checks.integer("num_candidates", num_candidates, 1, checks.MAX_K)
    checks.output("out", out, "int32", rows, num_candidates)


def _launch_best(launcher: Launcher, scores: Buffer, lengths: Buffer, num_candidates: int, out: Buffer) -> None:
    checks.unit_stride("scores", scores)
    rows, width = scores.shape
    if not out.shape[0]:
        return
    windows = Windows(scores, lengths)
    block_maxima = launch_maxima(launcher, windows, (rows, width), group=BLOCK, direct=0, skewed=False)
    chosen = config.choose_whole(launcher.device, rows, block_maxima.shape[1], num_candidates)
    launcher.launch(
        kernels.publish_blocks,
        dict(windows=windows, block_maxima=block_maxima, out=out, num_candidates=num_candidates, config=chosen),
        writes=[out],
        grid=out.shape[0],
        **select.resources(chosen),
    )


def _selection(empty: Empty, /, q: Any, k: int, world: int = 1, **_: Any) -> Selection:
    return new_selection(empty, -(-q.shape[0] // world), k)


def _publication(empty: Empty, /, num_candidates: int, **rest: Any) -> Any:
    selection = _selection(empty, **rest)
    return selection, empty((-(-rest["q"].shape[0] // rest.get("world", 1)), num_candidates), "int32")


def _candidates(empty: Empty, /, scores: Any, num_candidates: int, **_: Any) -> Any:
    return empty((scores.shape[0], num_candidates), "int32")


SELECT_DENSE = Op("select_dense", _check_layer, _selection, _launch_layer, for_rank(reference.select_dense), axes=AXES)
SELECT_AND_PUBLISH = Op(
    "select_and_publish", _check_source, _publication, _launch_source, for_rank(reference.select_and_publish), axes=AXES
)
SELECT_FROM_CANDIDATES = Op(
    "select_from_candidates",
    _check_layer,
    _selection,
    _launch_layer,
    for_rank(reference.select_from_candidates),
    axes=AXES,
)
BEST_CANDIDATES = Op(
    "best_candidates", _check_best, _candidates, _launch_best, reference.best_candidates, axes={"lengths": 1}
)
