"""`index_scores`, the indexer layers and `best_candidates`: their checks and results."""

from pallas_kernels import checks, reference
from pallas_kernels.axes import RowAxes, leading
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher, bind
from pallas_kernels.indexer import formats, kernels, layer
from pallas_kernels.indexer.layer import ConsumerLayer, DenseLayer, Layer, SourceLayer
from pallas_kernels.op import Empty, Op, arguments
from pallas_kernels.records import Selection
from pallas_kernels.reference.indexer import for_rank
from pallas_kernels.scoring import op as scoring
from pallas_kernels.scoring.context import BLOCK
from pallas_kernels.topk import coarse, config, select
from pallas_kernels.topk.launch import launch_maxima
from pallas_kernels.topk.op import check_selection, new_selection
from pallas_kernels.topk.rows import Rows

type _Selection = Selection[Buffer | None]
type _Publication = tuple[_Selection, Buffer]

# ---- index_scores


@arguments
class IndexScores[A](scoring.Scores[A]):
    starts: A | None


def _check_scores(call: IndexScores[Buffer], out: Buffer | None) -> None:
    scoring.check_scores(call, formats.of(call.cache), out)
    checks.optional("starts", call.starts, checks.INDEX, call.q.shape[0])
    if call.starts is not None and call.candidates is not None:
        raise ValueError("give either starts or candidates, and not both")


def _launch_scores(launcher: Launcher, call: IndexScores[Buffer], out: Buffer) -> None:
    scoring.launch_scores(launcher, call, formats.for_scoring(call, launcher.device), out, call.starts)


INDEX_SCORES: Op[IndexScores] = Op.of(
    "index_scores", IndexScores, _check_scores, scoring.new_scores, _launch_scores, reference.index_scores,
    axes=scoring.AXES, row_axes=scoring.row_axes,
)  # fmt: skip

# ---- select_dense and select_from_candidates


def _check_layer(call: Layer[Buffer], out: _Selection | None) -> None:
    rows = scoring.check(call, formats.of(call.cache))
    checks.integer("k", call.k, 1, checks.MAX_K)
    if isinstance(call, DenseLayer):
        checks.integer("keep_first", call.keep_first, 0, call.k)
        checks.integer("keep_last, which with keep_first must fit k,", call.keep_last, 0, call.k - call.keep_first)
        checks.optional("offsets", call.offsets, checks.INDEX, rows)
    if isinstance(call, ConsumerLayer):
        scoring.check_candidates(call.candidates, rows)
        checks.flag("is_sorted", call.is_sorted)
    layer.scratch_of(call).check(call.memory_budget)
    check_selection(out, rows, call.k)


def _selection(empty: Empty, call: Layer[Buffer]) -> _Selection:
    return new_selection(empty, layer.rank_rows(call), call.k)


def _launch_layer(launcher: Launcher, call: Layer[Buffer], out: _Selection) -> None:
    layer.launch(launcher, call, out)


def _row_axes(call: Layer[Buffer]) -> RowAxes | None:
    return scoring.row_axes(call) if call.world == 1 else None


SELECT_DENSE: Op[DenseLayer] = Op.of(
    "select_dense", DenseLayer, _check_layer, _selection, _launch_layer, for_rank(reference.select_dense),
    axes=scoring.AXES, row_axes=_row_axes,
)  # fmt: skip
SELECT_FROM_CANDIDATES: Op[ConsumerLayer] = Op.of(
    "select_from_candidates", ConsumerLayer, _check_layer, _selection, _launch_layer,
    for_rank(reference.select_from_candidates), axes=scoring.AXES, row_axes=_row_axes,
)  # fmt: skip

# ---- select_and_publish


def _check_source(call: SourceLayer[Buffer], out: _Publication | None) -> None:
    if out is not None:
        checks.pair("out", out, "(Selection, candidates)")
    selection, candidates = out or (None, None)
    _check_layer(call, selection)
    checks.integer("num_candidates", call.num_candidates, 1, checks.MAX_K)
    checks.output("out[1]", candidates, "int32", call.q.shape[0], call.num_candidates)


def _publication(empty: Empty, call: SourceLayer[Buffer]) -> _Publication:
    return _selection(empty, call), empty((layer.rank_rows(call), call.num_candidates), "int32")


def _launch_source(launcher: Launcher, call: SourceLayer[Buffer], out: _Publication) -> None:
    layer.launch(launcher, call, *out)


SELECT_AND_PUBLISH: Op[SourceLayer] = Op.of(
    "select_and_publish", SourceLayer, _check_source, _publication, _launch_source,
    for_rank(reference.select_and_publish), axes=scoring.AXES, row_axes=_row_axes,
)  # fmt: skip

# ---- best_candidates


@arguments
class BestCandidates[A]:
    scores: A
    lengths: A
    num_candidates: int


def _check_best(call: BestCandidates[Buffer], out: Buffer | None) -> None:
    rows, width = checks.array("scores", call.scores, checks.WIDEST_FIRST, "rows", "width").shape
    checks.width("scores", width)
    checks.array("lengths", call.lengths, checks.INDEX, rows)
    checks.integer("num_candidates", call.num_candidates, 1, checks.MAX_K)
    checks.output("out", out, "int32", rows, call.num_candidates)


def _candidates(empty: Empty, call: BestCandidates[Buffer]) -> Buffer:
    return empty((call.scores.shape[0], call.num_candidates), "int32")


def _launch_best(launcher: Launcher, call: BestCandidates[Buffer], out: Buffer) -> None:
    checks.unit_stride("scores", call.scores)
    if not out.shape[0]:
        return
    rows, shape, count = Rows(call.scores, call.lengths), coarse.Shape(*call.scores.shape), call.num_candidates
    best = launch_maxima(launcher, rows, shape, segment=BLOCK, direct=0, skewed=False)
    chosen = config.choose_whole(launcher.device, shape.rows, best.shape[1], count)
    kernel = bind(kernels.publish_blocks, rows=rows, block_maxima=best, out=out, num_candidates=count, config=chosen)
    launcher.per_thread(kernel, select.resources(chosen), grid=out.shape[0], writes=[out])


BEST_CANDIDATES: Op[BestCandidates] = Op.of(
    "best_candidates", BestCandidates, _check_best, _candidates, _launch_best, reference.best_candidates,
    axes={"lengths": 1}, row_axes=lambda _: RowAxes(leading("scores", "lengths")),
)  # fmt: skip
