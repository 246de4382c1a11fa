"""Which calls `tile_scorer` can take, and their arrays as it takes them."""

import dataclasses

from pallas_kernels.gpu import tiles
from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.tensor_core import E4M3
from pallas_kernels.records import PageTable, Table
from pallas_kernels.scoring.format import PlainFormat
from pallas_kernels.scoring.pages import Cache
from pallas_kernels.scoring.stream import TILE
from pallas_kernels.scoring.tile_scorer import TiledCache
from pallas_kernels.scoring.vectors import HEAD_DIM

_TILE_ROWS = 8


def _as_rows(pages: Buffer) -> Buffer:
    shape, strides = (*pages.shape[:-1], pages.shape[-1] // HEAD_DIM, HEAD_DIM), (*pages.strides[:-1], HEAD_DIM, 1)
    return dataclasses.replace(pages, shape=shape, dtype=E4M3, strides=strides)


def suits(q: Buffer, cache: Cache[Buffer], table: Table[Buffer]) -> bool:
    """The tensor cores must take FP8, and TMA must find every tile of keys, and every row's query, in one piece."""
    if not (isinstance(cache.format, PlainFormat) and cache.format.operand == E4M3 and isinstance(table, PageTable)):
        return False
    if table.page_size % TILE or cache.page_size % TILE or not tiles.enclosing_shape(_as_rows(cache.pages)):
        return False
    enclosing = tiles.enclosing_shape(q)
    return bool(enclosing and q.shape[1] % _TILE_ROWS == enclosing[1] % _TILE_ROWS == enclosing[2] % HEAD_DIM == 0)


def operand(cache: Cache[Buffer]) -> TiledCache:
    *layers, pages, _ = cache.pages.shape
    sizes = Size(layers[0] if layers else 1), Size(pages * cache.page_size)
    return TiledCache(tiles.ref(_as_rows(cache.pages)), cache.page_size, *sizes)
