"""The block indexer and its three local steps: their checks and launches."""

import math
from collections.abc import Callable
from typing import Any

from pallas_kernels import checks, reference, scalars
from pallas_kernels.blocks import choice, merge
from pallas_kernels.blocks.inputs import AXES, Inputs, check_heads, check_world, scores_shape
from pallas_kernels.blocks.shard import MAX_BLOCKS
from pallas_kernels.gpu.kernel import Buffer, Launcher, Size
from pallas_kernels.op import Empty, Op
from pallas_kernels.topk import config, select, tiling


def _choose(
    launcher: Launcher,
    body: Callable[..., None],
    rows: int,
    scores: Buffer,
    out: Buffer,
    k: int,
    coarse: bool,
    **rest: Any,
) -> None:
    heads = math.prod(scores.shape[:-2])
    kernel_rows, longest = tiling.shape(launcher, rows, scores.shape[-1] + (0 if scores.aligned else 3), coarse=coarse)
    chosen = config.choose_whole(launcher.device, kernel_rows * heads, longest, tiling.most_k(launcher, k))
    operands = dict(scores=scores, out=out, heads=heads, k=Size(k), config=chosen, **rest)
    if rows:
        launcher.launch(body, operands, writes=[out], grid=rows * heads, **select.resources(chosen))


def _check_select(k: Any, out: Any, **rest: Any) -> None:
    inputs = Inputs(**rest)
    inputs.check(may_be_gathered=False)
    checks.integer("k", k, 1, checks.MAX_K)
    checks.output("out", out, "int32", *inputs.head_axes, inputs.rows, k)


def _launch_select(launcher: Launcher, k: int, out: Buffer, **rest: Any) -> None:
    inputs = Inputs(**rest)
    scores = launcher.empty((*inputs.head_axes, inputs.rows, -(-inputs.columns // 4) * 4), "float32")
    inputs.launch(launcher, scores, skip_up_to=k, fill=False)
    _choose(launcher, choice.choose_blocks, out.shape[1], scores, out, k, inputs.is_prefill, shard=inputs.shard)


def _check_scores(skip_up_to: Any, out: Any, **rest: Any) -> None:
    inputs = Inputs(**rest)
    inputs.check(may_be_gathered=True)
    checks.integer("skip_up_to", skip_up_to, 0, MAX_BLOCKS)
    checks.output("out", out, "float32", *scores_shape(**rest), exact=True)


def _launch_scores(launcher: Launcher, skip_up_to: int, out: Buffer, **rest: Any) -> None:
    inputs = Inputs(**rest)
    inputs.launch(launcher, out, skip_up_to, fill=True)


def _candidates_shape(scores: Any, k: int, world: int) -> tuple[int, ...]:
    return *[world] * (scores.ndim == 4), *scores.shape[-3:-1], k, 2


def check_merged(name: str, world: int, k: int) -> None:
    if not 1 <= world * k <= merge.MAX_CANDIDATES:
        raise ValueError(
            f"{name} must make from 1 to {merge.MAX_CANDIDATES} candidates over {world} ranks, got {world * k}"
        )


def _check_local(scores: Any, k: Any, rank: Any, world: Any, replicas: Any, out: Any) -> None:
    check_world(rank, world, replicas)
    sources = [world // replicas] * (replicas > 1 or (isinstance(scores, Buffer) and scores.ndim == 4))
    *heads, _, columns = checks.array("scores", scores, ["float32"], *sources, "heads", "rows", "columns").shape
    check_heads("scores", math.prod(heads))
    if not 1 <= columns <= -(-MAX_BLOCKS // world):
        raise ValueError(f"scores must have from 1 to {-(-MAX_BLOCKS // world)} columns, got {columns}")
    checks.integer("k", k, 1, checks.MAX_K)
    check_merged("k", world, k)
    checks.output("out", out, "int32", *_candidates_shape(scores, k, world), exact=True)


def _launch_local(
    launcher: Launcher, scores: Buffer, k: int, rank: Any, world: int, replicas: int, out: Buffer
) -> None:
    checks.unit_stride("scores", scores)
    place = dict(rank=scalars.operand(rank), world=world, replicas=replicas, local_heads=scores.shape[-3])
    _choose(launcher, choice.choose_candidates, scores.shape[-2], scores, out, k, False, **place)


def _check_merge(candidates: Any, out: Any) -> None:
    world, heads, rows, k, _ = checks.array("candidates", candidates, ["int32"], "world", "heads", "rows", "k", 2).shape
    check_merged("candidates", world, k)
    check_heads("candidates", heads)
    checks.output("out", out, "int32", heads, rows, k)


def _launch_merge(launcher: Launcher, candidates: Buffer, out: Buffer) -> None:
    world, heads, _, k, _ = candidates.shape
    chosen = merge.Config(world, k)
    if out.shape[1]:
        launcher.launch(
            merge.merge_blocks,
            dict(candidates=candidates, out=out, heads=heads, config=chosen),
            writes=[out],
            grid=out.shape[1] * heads,
            threads=chosen.threads,
            shared=chosen.shared_words,
        )


def _ids(empty: Empty, /, q: Any, k: int, **_: Any) -> Any:
    return empty((q.shape[1], q.shape[0], k), "int32")


def _scores(empty: Empty, /, **arguments: Any) -> Any:
    return empty(scores_shape(**arguments), "float32")


def _candidates(empty: Empty, /, scores: Any, k: int, world: int, **_: Any) -> Any:
    return empty(_candidates_shape(scores, k, world), "int32")


def _merged(empty: Empty, /, candidates: Any, **_: Any) -> Any:
    return empty(candidates.shape[1:4], "int32")


SELECT_BLOCKS = Op("select_blocks", _check_select, _ids, _launch_select, reference.select_blocks, axes=AXES)
BLOCK_SCORES = Op("block_scores", _check_scores, _scores, _launch_scores, reference.block_scores, axes=AXES)
LOCAL_BEST_BLOCKS = Op(
    "local_best_blocks", _check_local, _candidates, _launch_local, reference.local_best_blocks, axes={"rank": 0}
)
MERGE_BEST_BLOCKS = Op("merge_best_blocks", _check_merge, _merged, _launch_merge, reference.merge_best_blocks)
