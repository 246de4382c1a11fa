"""The two ops of attention: their arguments, checks and operands."""

from typing import Any

from pallas_kernels import axes, checks, reference, tables
from pallas_kernels.attention import blocks, launch
from pallas_kernels.attention.latent import LATENT, PAGED_BYTES, ROPE, SCALED_BYTES, Format, LatentLists, Selected
from pallas_kernels.attention.rows import PIECE, TILE
from pallas_kernels.axes import RowAxes
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer, elementwise
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.op import Empty, Op, arguments
from pallas_kernels.records import Table

type Out = Buffer | tuple[Buffer, Buffer]

_BYTES = "uint8", "float8_e4m3fn"


@arguments
class Attention[A]:
    q: A
    scale: float | None
    sink: A | None
    return_lse: bool


def _check_attention(call: Attention[Buffer], out: Any, width: int) -> None:
    rows, heads, _ = call.q.shape
    if not heads:
        raise ValueError("q must have at least one head, got none")
    checks.optional("sink", call.sink, ["float32"], heads)
    checks.flag("return_lse", call.return_lse)
    if out is not None and call.return_lse:
        checks.pair("out", out, "(attended, lse)")
        checks.output("out[1]", out[1], "float32", rows, heads, exact=True)
    checks.output("out", out[0] if out and call.return_lse else out, "bfloat16", rows, heads, width, exact=True)


def _results(empty: Empty, call: Attention[Buffer], width: int) -> Out:
    attended = empty((*call.q.shape[:2], width), "bfloat16")
    return (attended, empty(tuple(call.q.shape[:2]), "float32")) if call.return_lse else attended


def _both(out: Out) -> tuple[Buffer, Buffer | None]:
    return out if isinstance(out, tuple) else (out, None)


# ---- sparse_attention


@arguments
class SparseAttention[A](Attention[A]):
    cache: A
    slots: A
    extra_cache: A | None
    extra_slots: A | None


def _format(cache: Buffer) -> Format:
    return "bf16" if cache.dtype.name == "bfloat16" else "paged" if cache.shape[-1] == PAGED_BYTES else "scaled"


def _check_selected(prefix: str, cache: object, slots: object, rows: int, depth: int) -> Format:
    name, is_bf16 = f"{prefix}cache", not isinstance(cache, Buffer) or cache.dtype.itemsize > 1
    if is_bf16 or depth > LATENT:
        dtypes, width = (["bfloat16"], depth) if is_bf16 else (list(_BYTES), SCALED_BYTES)
        head_axis = [1] if getattr(cache, "ndim", 0) > 2 else []
        found = checks.array(name, cache, dtypes, "slots", *head_axis, width)
    else:
        found = checks.array(name, cache, _BYTES, "pages", "page size", PAGED_BYTES)
        if found.shape[0] * found.shape[1] > lanes.INT_MAX:
            raise ValueError(f"{name} must have fewer than 2^31 slots, got {list(found.shape)}")
    if not all(found.shape):
        raise ValueError(f"{name} must not be empty, got {list(found.shape)}")
    checks.width(f"{prefix}slots", checks.array(f"{prefix}slots", slots, checks.INDEX, rows, "k").shape[1])
    return _format(found)


def _check_sparse(call: SparseAttention[Buffer], out: Out | None) -> None:
    rows, _, depth = checks.array("q", call.q, ["bfloat16"], "rows", "heads", "576 or 512").shape
    if depth not in (LATENT, LATENT + ROPE):
        raise ValueError(f"q must have {LATENT + ROPE} channels, or {LATENT} without RoPE, got {depth}")
    checks.number("scale", call.scale, 1)
    kind = _check_selected("", call.cache, call.slots, rows, depth)
    checks.together({"extra_cache": call.extra_cache, "extra_slots": call.extra_slots})
    if (
        call.extra_cache is not None
        and _check_selected("extra_", call.extra_cache, call.extra_slots, rows, depth) != kind
    ):
        raise ValueError("extra_cache must have the format of cache")
    _check_attention(call, out, LATENT)


def _selected(name: str, cache: Buffer, slots: Buffer) -> Selected:
    if _format(cache) != "paged":
        checks.aligned(name, rows := axes.as_rows(cache))
        return Selected(rows, elementwise(slots))
    if cache.shape[1] > 1 and cache.strides[1] != PAGED_BYTES:
        raise ValueError(f"{name} must have contiguous pages, got strides {cache.strides}; {checks.LAYOUT_ADVICE}")
    whole = Buffer((cache.shape[0], PAGED_BYTES), cache.dtype, cache.strides[::2], cache.misalignment)
    checks.aligned(f"the pages of {name}", whole)
    return Selected(cache, elementwise(slots))


def _launch_sparse(launcher: Launcher, call: SparseAttention[Buffer], out: Out) -> None:
    main, extra = _selected("cache", call.cache, call.slots), None
    if call.extra_cache and call.extra_slots:
        extra = _selected("extra_cache", call.extra_cache, call.extra_slots)
    lists = LatentLists(main, extra, _format(call.cache), int(call.q.shape[2]) // PIECE)
    tiles = sum(-(-x.shape[1] // TILE) for x in (call.slots, call.extra_slots) if x)
    assert call.scale
    launch.launch(launcher, launch.Call(call.q, lists, tiles, 1, float(call.scale), 1.0, call.sink, *_both(out)))


SPARSE_ATTENTION: Op[SparseAttention] = Op.of(
    "sparse_attention",
    SparseAttention,
    _check_sparse,
    lambda empty, call: _results(empty, call, LATENT),
    _launch_sparse,
    reference.sparse_attention,
    axes={"slots": 2, "extra_slots": 2},
    row_axes=lambda call: RowAxes(axes.leading("q", "slots", *["extra_slots"] * (call.extra_slots is not None))),
)

# ---- block_attention


@arguments
class BlockAttention[A](Attention[A]):
    k: A
    v: A
    table: Table[A]
    lengths: A
    blocks: A
    block_size: int
    value_scale: float


def _check_blocks(call: BlockAttention[Buffer], out: Out | None) -> None:
    rows, heads, _ = checks.array("q", call.q, ["bfloat16"], "rows", "heads", blocks.DIM).shape
    k = checks.array("k", call.k, ["bfloat16", "float8_e4m3fn"], "slots", "KV heads", blocks.DIM)
    checks.array("v", call.v, [k.dtype.name], *k.shape)
    if not all(k.shape) or heads % k.shape[1]:
        raise ValueError(f"k must have some slots, and heads that divide the {heads} of q, got {list(k.shape)}")
    tables.check(call.table, rows)
    checks.array("lengths", call.lengths, checks.INDEX, rows)
    count = checks.array("blocks", call.blocks, checks.INDEX, k.shape[1], rows, "blocks").shape[2]
    checks.width("blocks", count * checks.integer("block_size", call.block_size, 1, checks.MAX_WIDTH))
    if call.scale is not None:
        checks.number("scale", call.scale, 1)
    checks.number("value_scale", call.value_scale, 1)
    _check_attention(call, out, blocks.DIM)


def _launch_blocks(launcher: Launcher, call: BlockAttention[Buffer], out: Out) -> None:
    checks.aligned("k", call.k)
    checks.aligned("v", call.v)
    table, size = tables.operand(call.table), int(call.block_size)
    lists = blocks.BlockLists(call.k, call.v, table, call.lengths, elementwise(call.blocks), size)
    tiles = -(-call.blocks.shape[2] * size // TILE)
    scales = (float(call.scale or blocks.DIM**-0.5), float(call.value_scale))
    launch.launch(launcher, launch.Call(call.q, lists, tiles, call.k.shape[1], *scales, call.sink, *_both(out)))


BLOCK_ATTENTION: Op[BlockAttention] = Op.of(
    "block_attention",
    BlockAttention,
    _check_blocks,
    lambda empty, call: _results(empty, call, blocks.DIM),
    _launch_blocks,
    reference.block_attention,
    axes=tables.AXES | axes.vectors("lengths"),
    row_axes=lambda call: RowAxes(axes.leading("q", "lengths", f"table.{tables.by_row(call.table)}") | {"blocks": 1}),
)
