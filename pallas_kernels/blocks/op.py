"""The block indexer and its three local steps: their arguments, checks and launches."""

import math

from pallas_kernels import checks, reference, scalars, tables
from pallas_kernels.axes import RowAxes
from pallas_kernels.blocks import choice, merge
from pallas_kernels.blocks.scoring import AXES, BlockScoring, Scorer, check_heads, check_world
from pallas_kernels.blocks.shard import MAX_BLOCKS
from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.op import Empty, Op, arguments
from pallas_kernels.topk import coarse, config, select

_MOST_SKEW = 3
"""How many float32 scores may lie between a 16-byte boundary and the start of a row."""


def _for_choosing(launcher: Launcher, rows: int, scores: Buffer, k: int, is_coarse: bool) -> config.Config:
    shape = coarse.shape(launcher, rows, scores.shape[-1] + (0 if scores.aligned else _MOST_SKEW), coarse=is_coarse)
    heads = math.prod(scores.shape[:-2])
    return config.choose_whole(launcher.device, shape.rows * heads, shape.longest, coarse.most_k(launcher, k))


def check_merged(name: str, world: int, k: int) -> None:
    if not 1 <= world * k <= merge.MAX_CANDIDATES:
        raise ValueError(
            f"{name} must make from 1 to {merge.MAX_CANDIDATES} candidates over {world} ranks, got {world * k}"
        )


def _row_axes(call: BlockScoring[Buffer]) -> RowAxes | None:
    """`row_starts` ties the rows together."""
    arguments = {"q": call.q.ndim - 3, "lengths": 0, f"table.{tables.by_row(call.table)}": 0}
    return None if call.row_starts else RowAxes(arguments, results=call.q.ndim - 2, together=call.rows_per_request)


# ---- select_blocks


@arguments
class SelectBlocks[A](BlockScoring[A]):
    k: int


def _check_select(call: SelectBlocks[Buffer], out: Buffer | None) -> None:
    (scorer := Scorer(call)).check(may_be_gathered=False)
    checks.integer("k", call.k, 1, checks.MAX_K)
    checks.output("out", out, "int32", *scorer.head_axes, scorer.rows, call.k)


def _ids(empty: Empty, call: SelectBlocks[Buffer]) -> Buffer:
    return empty((call.q.shape[1], call.q.shape[0], call.k), "int32")


def _launch_select(launcher: Launcher, call: SelectBlocks[Buffer], out: Buffer) -> None:
    scorer, k = Scorer(call), call.k
    heads, rows, columns = scorer.scores_shape
    scores = launcher.empty((heads, rows, -(-columns // 4) * 4), "float32")
    scorer.launch(launcher, scores, skip_up_to=k, fill=False)
    if out_rows := out.shape[1]:
        chosen = _for_choosing(launcher, out_rows, scores, k, scorer.is_prefill)
        kernel = bind(
            choice.choose_blocks, scores=scores, shard=scorer.shard, out=out, heads=heads, k=Size(k), config=chosen
        )
        launcher.per_thread(kernel, select.resources(chosen), grid=out_rows * heads, writes=[out])


SELECT_BLOCKS: Op[SelectBlocks] = Op.of(
    "select_blocks", SelectBlocks, _check_select, _ids, _launch_select, reference.select_blocks,
    axes=AXES, row_axes=_row_axes,
)  # fmt: skip

# ---- block_scores


@arguments
class BlockScores[A](BlockScoring[A]):
    rank: int | A
    world: int
    replicas: int
    skip_up_to: int


def _scorer(call: BlockScores[Buffer]) -> Scorer:
    return Scorer(call, call.rank, call.world, call.replicas)


def _check_scores(call: BlockScores[Buffer], out: Buffer | None) -> None:
    _scorer(call).check(may_be_gathered=True)
    checks.integer("skip_up_to", call.skip_up_to, 0, MAX_BLOCKS)
    checks.output("out", out, "float32", *_scorer(call).scores_shape, exact=True)


def _scores(empty: Empty, call: BlockScores[Buffer]) -> Buffer:
    return empty(_scorer(call).scores_shape, "float32")


def _launch_scores(launcher: Launcher, call: BlockScores[Buffer], out: Buffer) -> None:
    _scorer(call).launch(launcher, out, call.skip_up_to, fill=True)


BLOCK_SCORES: Op[BlockScores] = Op.of(
    "block_scores", BlockScores, _check_scores, _scores, _launch_scores, reference.block_scores,
    axes=AXES, row_axes=_row_axes,
)  # fmt: skip

# ---- local_best_blocks


@arguments
class LocalBestBlocks[A]:
    scores: A
    k: int
    rank: int | A
    world: int
    replicas: int


def _candidates_shape(call: LocalBestBlocks[Buffer]) -> tuple[int, ...]:
    return *[call.world] * (call.scores.ndim == 4), *call.scores.shape[-3:-1], call.k, 2


def _check_local(call: LocalBestBlocks[Buffer], out: Buffer | None) -> None:
    scores, world, replicas = call.scores, call.world, call.replicas
    check_world(call.rank, world, replicas)
    sources = [world // replicas] * (replicas > 1 or (isinstance(scores, Buffer) and scores.ndim == 4))
    *heads, _, columns = checks.array("scores", scores, ["float32"], *sources, "heads", "rows", "columns").shape
    check_heads("scores", math.prod(heads))
    if not 1 <= columns <= -(-MAX_BLOCKS // world):
        raise ValueError(f"scores must have from 1 to {-(-MAX_BLOCKS // world)} columns, got {columns}")
    checks.integer("k", call.k, 1, checks.MAX_K)
    check_merged("k", world, call.k)
    checks.output("out", out, "int32", *_candidates_shape(call), exact=True)


def _candidates(empty: Empty, call: LocalBestBlocks[Buffer]) -> Buffer:
    return empty(_candidates_shape(call), "int32")


def _launch_local(launcher: Launcher, call: LocalBestBlocks[Buffer], out: Buffer) -> None:
    checks.unit_stride("scores", scores := call.scores)
    if rows := scores.shape[-2]:
        chosen, heads = _for_choosing(launcher, rows, scores, call.k, False), math.prod(scores.shape[:-2])
        kernel = bind(
            choice.choose_candidates,
            scores=scores,
            rank=scalars.operand(call.rank),
            world=call.world,
            out=out,
            heads=heads,
            local_heads=scores.shape[-3],
            replicas=call.replicas,
            k=Size(call.k),
            config=chosen,
        )
        launcher.per_thread(kernel, select.resources(chosen), grid=rows * heads, writes=[out])


LOCAL_BEST_BLOCKS: Op[LocalBestBlocks] = Op.of(
    "local_best_blocks", LocalBestBlocks, _check_local, _candidates, _launch_local, reference.local_best_blocks,
    axes={"rank": 0}, row_axes=lambda call: RowAxes({"scores": call.scores.ndim - 2}, results=call.scores.ndim - 2),
)  # fmt: skip

# ---- merge_best_blocks


@arguments
class MergeBestBlocks[A]:
    candidates: A


def _check_merge(call: MergeBestBlocks[Buffer], out: Buffer | None) -> None:
    candidates = checks.array("candidates", call.candidates, ["int32"], "world", "heads", "rows", "k", 2)
    world, heads, rows, k, _ = candidates.shape
    check_merged("candidates", world, k)
    check_heads("candidates", heads)
    checks.output("out", out, "int32", heads, rows, k)


def _merged(empty: Empty, call: MergeBestBlocks[Buffer]) -> Buffer:
    return empty(call.candidates.shape[1:4], "int32")


def _launch_merge(launcher: Launcher, call: MergeBestBlocks[Buffer], out: Buffer) -> None:
    world, heads, _, k, _ = call.candidates.shape
    if rows := out.shape[1]:
        chosen = merge.Config(world, k)
        kernel = bind(merge.merge_blocks, candidates=call.candidates, out=out, heads=heads, config=chosen)
        resources = Resources(chosen.threads, shared=chosen.shared_words)
        launcher.per_thread(kernel, resources, grid=rows * heads, writes=[out])


MERGE_BEST_BLOCKS: Op[MergeBestBlocks] = Op.of(
    "merge_best_blocks", MergeBestBlocks, _check_merge, _merged, _launch_merge, reference.merge_best_blocks,
    row_axes=lambda _: RowAxes({"candidates": 2}, results=1),
)  # fmt: skip
