"""The arguments that `select_blocks` and `block_scores` share: their checks, and the scorer's launch."""

import dataclasses
import math
from typing import Literal

from pallas_kernels import checks, groups, scalars, tables
from pallas_kernels.blocks import config, prefill, reduction, scorer, stream
from pallas_kernels.blocks.queries import Queries
from pallas_kernels.blocks.rule import Rule
from pallas_kernels.blocks.shard import DIM, MAX_BLOCK_SIZE, MAX_BLOCKS, Shard
from pallas_kernels.gpu import floats
from pallas_kernels.gpu.buffer import Buffer, Size, bucket
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.op import arguments
from pallas_kernels.records import PageTable, Table

MAX_WORLD = 64
AXES = tables.AXES | {"lengths": 1, "layer": 0, "rank": 0}
_DTYPES = "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"


@arguments
class BlockScoring[A]:
    q: A
    keys: A
    table: Table[A]
    lengths: A
    block_size: int
    init_blocks: int
    local_blocks: int
    score: Literal["max", "lse"]
    scale: float | None
    rows_per_request: int
    row_starts: A | None
    layer: int | A | None


def check_world(rank: object, world: int, replicas: int) -> None:
    checks.integer("world", world, 1, MAX_WORLD)
    scalars.check("rank", rank, world)
    checks.integer("replicas", replicas, 1, world)
    if world % replicas:
        raise ValueError(f"replicas must divide the {world} ranks, got {replicas}")


def check_heads(name: str, heads: int) -> None:
    if not 1 <= heads <= config.MAX_QUERIES:
        raise ValueError(f"{name} must have from 1 to {config.MAX_QUERIES} distinct heads in all, got {heads}")


class Scorer:
    """The scoring of one call, on one of `world` ranks."""

    def __init__(self, call: BlockScoring[Buffer], rank: int | Buffer = 0, world: int = 1, replicas: int = 1) -> None:
        self.call, self.rank, self.world, self.replicas = call, rank, world, replicas

    def check(self, may_be_gathered: bool) -> None:
        call = self.call
        check_world(self.rank, self.world, self.replicas)
        gathered = may_be_gathered and isinstance(call.q, Buffer) and call.q.ndim == 4
        q = checks.array("q", call.q, _DTYPES, *[self.world] * gathered, "rows", "heads", DIM)
        if self.replicas > 1 and not gathered:
            raise ValueError("replicas needs q as gathered from all ranks, [world, rows, heads, 128]")
        pool = self.pool()
        if not 0 < (slots := math.prod(pool.shape[call.layer is not None : -1])) < 2**31:
            raise ValueError(f"keys must hold from 1 to {2**31 - 1} slots, got {slots}")
        if pool.dtype != q.dtype and (pool.dtype.itemsize, q.dtype.itemsize) != (1, 2):
            raise ValueError(
                f"keys must have the dtype of q, {q.dtype}, or be FP8 under a 16-bit q, got {pool.dtype}; cast q"
            )
        tables.check(call.table, self.rows)
        checks.array("lengths", call.lengths, checks.INDEX, self.rows)
        checks.integer("block_size", call.block_size, 1, MAX_BLOCK_SIZE)
        if (blocks := -(-tables.capacity(call.table) // call.block_size)) > MAX_BLOCKS:
            raise ValueError(f"table must cover at most {MAX_BLOCKS} blocks of {call.block_size}, got {blocks}")
        check_heads("q", math.prod(self.head_axes))
        checks.integer("init_blocks", call.init_blocks, 0, MAX_BLOCKS)
        checks.integer("local_blocks", call.local_blocks, 0, MAX_BLOCKS)
        if not isinstance(call.score, str) or call.score not in reduction.REDUCERS:
            raise ValueError(f"score must be 'max' or 'lse', got {call.score!r}")
        if call.scale is not None:
            checks.number("scale", call.scale, 1)
            if not 1e-30 <= call.scale <= 1e30:
                raise ValueError(f"scale must be from 1e-30 to 1e30, got {call.scale}")
        groups.check(self.rows, call.rows_per_request, call.row_starts)

    def pool(self) -> Buffer:
        """The keys without an engine's axis of one head: `[(layers,) slots, 128]`, or in the table's pages."""
        keys, table, flat = self.call.keys, self.call.table, 2 + (self.call.layer is not None)
        if isinstance(keys, Buffer) and keys.ndim > flat and keys.shape[-2] == 1:
            shape, strides = ((*x[:-2], x[-1]) for x in (keys.shape, keys.strides))
            keys = dataclasses.replace(keys, shape=shape, strides=strides)
        has_pages = isinstance(keys, Buffer) and keys.ndim == flat + 1
        has_pages = has_pages and isinstance(table, PageTable) and keys.shape[-2] == table.page_size
        slots = ("pages", keys.shape[-2]) if has_pages else ("slots",)
        return scalars.check_pool("keys", keys, self.call.layer, _DTYPES, *slots, DIM)

    @property
    def rows(self) -> int:
        return self.call.q.shape[-3]

    @property
    def head_axes(self) -> tuple[int, ...]:
        return *[self.world // self.replicas] * (self.call.q.ndim == 4), self.call.q.shape[-2]

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.head_axes, self.rows, -(-tables.capacity(self.call.table) // (self.call.block_size * self.world))

    @property
    def shard(self) -> Shard[scalars.Scalar]:
        call, rank = self.call, scalars.operand(self.rank) if self.world > 1 or isinstance(self.rank, Buffer) else 0
        return Shard(call.lengths, Size(tables.capacity(call.table)), rank, self.world, call.block_size)

    @property
    def is_prefill(self) -> bool:
        return self.call.row_starts is not None or self.call.rows_per_request > config.MAX_DRAFTS

    def key_reads(self, heads: int) -> int:
        """About how many times a request's keys are read, over all requests."""
        if self.is_prefill:
            return -(-self.rows * heads // (2 * config.MAX_QUERIES))
        each = self.call.rows_per_request
        return self.rows // each * -(-each // self._drafts(heads).size)

    def _drafts(self, heads: int) -> groups.Groups:
        each, most = self.call.rows_per_request, min(config.MAX_QUERIES // heads, config.MAX_DRAFTS)
        if each > groups.MOST_DRAFTS:  # A prompt's length, which must not call for its own kernel.
            return groups.Groups(most, Size(each))
        return groups.Groups(groups.even_size(each, most), each)

    def launch(self, launcher: Launcher, scores: Buffer, skip_up_to: int, fill: bool) -> None:
        call, keys, heads = self.call, self.pool(), math.prod(self.head_axes)
        checks.aligned("q", call.q)
        checks.aligned("keys", keys)
        if not self.rows:
            return
        size = keys.dtype.itemsize
        if self.is_prefill:
            body, chosen = prefill.score_blocks_in_prefill, config.for_prefill(launcher.device, call.score, size)
            grouped = groups.Groups(8 * chosen.octets // heads, Size(call.rows_per_request), call.row_starts)
            shared = launcher.spreading(chosen.ctas, config.prefill_words(chosen.octets, chosen.stages, size))
        else:
            body, grouped = scorer.score_blocks, self._drafts(heads)
            may_share = call.score == "max" and stream.chunks_per_block(call.block_size) % config.WARPS == 0
            count = bucket(self.key_reads(heads))
            chosen = config.choose(launcher, heads, grouped.size, count, self.world, size, may_share)
            shared = chosen.shared_words(launcher, size)
        factor = floats.bits_of((call.scale or DIM**-0.5) * math.log2(math.e))
        kernel = bind(
            body,
            queries=Queries(call.q, heads, call.q.shape[-2], self.replicas),
            keys=keys,
            layer=scalars.operand(call.layer),
            table=tables.operand(call.table),
            shard=self.shard,
            groups=grouped,
            rule=Rule(call.score, Size(factor), Size(call.init_blocks), Size(call.local_blocks), Size(skip_up_to)),
            scores=scores,
            fill=fill,
            config=chosen,
        )
        launcher.per_thread(kernel, Resources(config.THREADS, shared=shared), grid=chosen.ctas, writes=[scores])
