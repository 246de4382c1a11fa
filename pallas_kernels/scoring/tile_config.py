"""How `tile_scorer` fills a Hopper. Measured on an H100 and an H200; no choice changes a score's bits."""

import dataclasses

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import groups
from pallas_kernels.gpu import tiles
from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.gpu.tensor_core import E4M3
from pallas_kernels.scoring.format import SCALE_BYTES
from pallas_kernels.scoring.stream import TILE
from pallas_kernels.scoring.vectors import HEAD_DIM

SCALE_ROWS = TILE * SCALE_BYTES // HEAD_DIM
"""A tile's scales, as rows of 128 bytes."""
NOTE_WORDS = 4
_MOST_COLUMNS = 128
"""Of one product: a thread has half as many results, and a quarter as many weights."""
_NARROW = 64
"""Up to so many columns, four consumers fit the registers without taking any from the producer."""
_REGISTERS = {3: (56, 152), 4: (32, 112)}
"""For wider products, by the number of consumers."""
_QUERY_STAGES, _OTHER_BYTES = 2, 2048
_TILES_IN_FLIGHT = {2: 8, 3: 12, 4: 12}
"""By the number of consumers. More only lengthen the queues of the memory, and slow decode down by up to 5%."""
_PREFETCHED_TILES = 4
"""More delay the first copies by up to a microsecond where no earlier kernel overlaps, as in a server."""


@dataclasses.dataclass(frozen=True)
class TileConfig:
    heads: int
    rows_at_once: int
    """In a consumer's product: 1, 2 or 4."""
    parts: int
    """Of a group, for a consumer each. If there are more consumers, they take turns with the tiles."""
    consumers: int
    tiles: int
    """In a chunk."""
    stages: int
    ctas: int
    registers: tuple[int, int] | None
    """Of a producer's thread and of a consumer's, if they differ."""
    prefetch: int
    """Tiles that a CTA asks L2 for while the previous kernel runs; at most 32."""
    reads_once: bool
    """No other group needs the keys, so they need not push the scores out of L2."""
    query_stages: int = _QUERY_STAGES
    gap: int = 2
    """See `Schedule.gap`."""

    @property
    def rows(self) -> int:
        """In a group."""
        return self.parts * self.rows_at_once

    @property
    def columns(self) -> int:
        """Of a product."""
        return self.rows_at_once * self.heads

    def shared(self) -> dict[str, object]:
        stages, slots = self.stages, self.query_stages
        return dict(
            keys=tiles.Rows((stages, self.tiles, TILE, HEAD_DIM), E4M3),
            queries=tiles.Rows((slots, self.rows * self.heads, HEAD_DIM), E4M3),
            scales=plgpu.SMEM((stages, self.tiles, SCALE_ROWS, HEAD_DIM), E4M3),
            present=plgpu.SMEM((stages,), jnp.int32),
            notes=plgpu.SMEM((slots * NOTE_WORDS,), jnp.int32),
            sums=plgpu.SMEM((4,), jnp.int32),
            keys_arrived=plgpu.Barrier(num_arrivals=2 * self.tiles, num_barriers=stages),
            keys_read=plgpu.Barrier(num_arrivals=self.consumers, num_barriers=stages),
            queries_arrived=plgpu.Barrier(num_arrivals=self.rows, num_barriers=slots),
            queries_read=plgpu.Barrier(num_arrivals=self.consumers, num_barriers=slots),
        )


def choose(launcher: Launcher, heads: int, drafts: int | None) -> TileConfig:
    """`drafts` is the number of each request's rows, or None if they may be many."""
    rows = drafts or groups.MOST_DRAFTS * 3
    at_once = next(n for n in (4, 2, 1) if n * heads <= _MOST_COLUMNS and n <= bucket(rows))
    is_narrow = at_once * heads <= _NARROW
    fits_four = at_once < 4  # Four rows have twice as many scores to write.
    parts = groups.even_size(-(-rows // at_once), 4 if fits_four else 3)
    most = 4 if is_narrow or fits_four else 3
    consumers = most - most % parts
    tiles = 2 if parts == 4 or consumers == 2 else 3 if consumers // parts == 3 else 4
    room = launcher.device.shared_bytes - _OTHER_BYTES - _QUERY_STAGES * parts * at_once * heads * HEAD_DIM
    in_flight = min(room // (TILE * (HEAD_DIM + SCALE_BYTES)), _TILES_IN_FLIGHT[consumers])
    return TileConfig(
        heads,
        at_once,
        parts,
        consumers,
        tiles,
        stages=in_flight // tiles,
        ctas=launcher.device.multiprocessors,
        registers=None if is_narrow else _REGISTERS.get(consumers),
        prefetch=_PREFETCHED_TILES if launcher.overlaps and drafts else 0,
        reads_once=rows <= parts * at_once,
    )


def starts_too_slowly(heads: int, rows: int) -> bool:
    """For one request of little work, on which the gathering scorers are a microsecond quicker."""
    return heads * rows <= _NARROW
