"""The arguments that `select_blocks` and `block_scores` share: their checks, and the scorer's launch."""

import dataclasses
import math
from typing import Any

import numpy as np

from pallas_kernels import checks, groups, scalars, tables
from pallas_kernels.blocks import config, pooling, prefill, scorer, stream
from pallas_kernels.blocks.queries import Queries
from pallas_kernels.blocks.rule import Rule
from pallas_kernels.blocks.shard import DIM, MAX_BLOCKS, Shard
from pallas_kernels.gpu.kernel import Buffer, Launcher, Size, bucket
from pallas_kernels.records import PageTable

MAX_WORLD = 64
AXES = tables.AXES | {"lengths": 1, "layer": 0, "rank": 0}
_WIDE, _NARROW = ["bfloat16", "float16"], ["float8_e4m3fn", "float8_e5m2"]


def check_world(rank: Any, world: Any, replicas: Any) -> None:
    checks.integer("world", world, 1, MAX_WORLD)
    scalars.check("rank", rank, world)
    checks.integer("replicas", replicas, 1, world)
    if world % replicas:
        raise ValueError(f"replicas must divide the {world} ranks, got {replicas}")


def check_heads(name: str, heads: int) -> None:
    if not 1 <= heads <= config.MAX_QUERIES:
        raise ValueError(f"{name} must have from 1 to {config.MAX_QUERIES} distinct heads in all, got {heads}")


def scores_shape(q: Any, table: Any, block_size: int, world: int, replicas: int, **_: Any) -> tuple[int, ...]:
    columns = -(-tables.capacity(table) // (block_size * world))
    return *[world // replicas] * (q.ndim == 4), q.shape[-2], q.shape[-3], columns


@dataclasses.dataclass(frozen=True)
class Inputs:
    q: Any
    keys: Any
    table: Any
    lengths: Any
    block_size: Any
    init_blocks: Any
    local_blocks: Any
    score: Any
    scale: Any
    rows_per_request: Any
    row_starts: Any
    layer: Any
    rank: Any = 0
    world: Any = 1
    replicas: Any = 1

    def check(self, may_be_gathered: bool) -> None:
        check_world(self.rank, self.world, self.replicas)
        gathered = may_be_gathered and isinstance(self.q, Buffer) and self.q.ndim == 4
        q = checks.array("q", self.q, _WIDE + _NARROW, *[self.world] * gathered, "rows", "heads", DIM)
        if self.replicas > 1 and not gathered:
            raise ValueError("replicas needs q as gathered from all ranks, [world, rows, heads, 128]")
        pool = self.pool()
        if not 0 < (slots := math.prod(pool.shape[self.layer is not None : -1])) < 2**31:
            raise ValueError(f"keys must hold from 1 to {2**31 - 1} slots, got {slots}")
        if pool.dtype != q.dtype and (pool.dtype.itemsize, q.dtype.itemsize) != (1, 2):
            raise ValueError(
                f"keys must have the dtype of q, {q.dtype}, or be FP8 under a 16-bit q, got {pool.dtype}; cast q"
            )
        tables.check(self.table, self.rows)
        checks.array("lengths", self.lengths, checks.INDEX, self.rows)
        checks.integer("block_size", self.block_size, 1, 1024)
        if (blocks := -(-tables.capacity(self.table) // self.block_size)) > MAX_BLOCKS:
            raise ValueError(f"table must cover at most {MAX_BLOCKS} blocks of {self.block_size}, got {blocks}")
        check_heads("q", math.prod(self.head_axes))
        checks.integer("init_blocks", self.init_blocks, 0, MAX_BLOCKS)
        checks.integer("local_blocks", self.local_blocks, 0, MAX_BLOCKS)
        if not isinstance(self.score, str) or self.score not in pooling.POOLS:
            raise ValueError(f"score must be 'max' or 'lse', got {self.score!r}")
        if self.scale is not None:
            checks.number("scale", self.scale, 1)
            if not 1e-30 <= self.scale <= 1e30:
                raise ValueError(f"scale must be from 1e-30 to 1e30, got {self.scale}")
        groups.check(self.rows, self.rows_per_request, self.row_starts)

    def pool(self) -> Buffer:
        """The keys without an engine's axis of one head: `[(layers,) slots, 128]`, or in the table's pages."""
        keys, flat = self.keys, 2 + (self.layer is not None)
        if isinstance(keys, Buffer) and keys.ndim > flat and keys.shape[-2] == 1:
            shape, strides = ((*x[:-2], x[-1]) for x in (keys.shape, keys.strides))
            keys = dataclasses.replace(keys, shape=shape, strides=strides)
        has_pages = isinstance(keys, Buffer) and keys.ndim == flat + 1 and isinstance(self.table, PageTable)
        slots = ("pages", keys.shape[-2]) if has_pages and keys.shape[-2] == self.table.page_size else ("slots",)
        return scalars.check_pool("keys", keys, self.layer, _WIDE + _NARROW, *slots, DIM)

    @property
    def rows(self) -> int:
        return self.q.shape[-3]

    @property
    def head_axes(self) -> tuple[int, ...]:
        return scores_shape(**vars(self))[:-2]

    @property
    def columns(self) -> int:
        return scores_shape(**vars(self))[-1]

    @property
    def shard(self) -> Shard:
        rank = scalars.operand(self.rank) if self.world > 1 or isinstance(self.rank, Buffer) else 0
        return Shard(self.lengths, Size(tables.capacity(self.table)), rank, self.world, self.block_size)

    @property
    def is_prefill(self) -> bool:
        return self.row_starts is not None or self.rows_per_request > config.MAX_DRAFTS

    def key_reads(self, heads: int) -> int:
        """About how many times a request's keys are read, over all requests."""
        if self.is_prefill:
            return -(-self.rows * heads // (2 * config.MAX_QUERIES))
        return self.rows // self.rows_per_request * -(-self.rows_per_request // self._drafts(heads).size)

    def _drafts(self, heads: int) -> groups.Groups:
        most = min(config.MAX_QUERIES // heads, config.MAX_DRAFTS)
        if self.rows_per_request > groups.MOST_DRAFTS:  # A prompt's length, which must not call for its own kernel.
            return groups.Groups(most, Size(self.rows_per_request))
        return groups.Groups(groups.even_size(self.rows_per_request, most), self.rows_per_request)

    def launch(self, launcher: Launcher, scores: Buffer, skip_up_to: int, fill: bool) -> None:
        keys, heads = self.pool(), math.prod(self.head_axes)
        checks.aligned("q", self.q)
        checks.aligned("keys", keys)
        if not self.rows:
            return
        factor = np.float32((self.scale or DIM**-0.5) * math.log2(math.e)).view(np.int32).item()
        size = keys.dtype.itemsize
        if self.is_prefill:
            body, chosen = prefill.score_blocks_in_prefill, config.for_prefill(launcher.device, self.score, size)
            grouped = groups.Groups(8 * chosen.octets // heads, Size(self.rows_per_request), self.row_starts)
            shared = launcher.spreading(chosen.blocks, config.prefill_words(chosen.octets, chosen.stages, size))
        else:
            body, grouped = scorer.score_blocks, self._drafts(heads)
            may_share = self.score == "max" and stream.chunks_per_block(self.block_size) % config.WARPS == 0
            count = bucket(self.key_reads(heads))
            chosen = config.choose(launcher, heads, grouped.size, count, self.world, size, may_share)
            shared = chosen.shared_words(launcher, size)
        launcher.launch(
            body,
            dict(
                queries=Queries(self.q, heads, self.q.shape[-2], self.replicas),
                keys=keys,
                layer=scalars.operand(self.layer),
                table=tables.operand(self.table),
                shard=self.shard,
                groups=grouped,
                rule=Rule(self.score, *map(Size, (factor, self.init_blocks, self.local_blocks, skip_up_to))),
                scores=scores,
                fill=fill,
                config=chosen,
            ),
            writes=[scores],
            grid=chosen.blocks,
            threads=config.THREADS,
            shared=shared,
        )
