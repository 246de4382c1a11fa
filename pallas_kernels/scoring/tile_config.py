"""How `tile_scorer` fills a Hopper. Measured on an H100; no choice changes a score's bits."""

import dataclasses

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import groups
from pallas_kernels.gpu import tiles
from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.tensor_core import E4M3
from pallas_kernels.scoring.format import SCALE_BYTES
from pallas_kernels.scoring.stream import TILE
from pallas_kernels.scoring.vectors import HEAD_DIM

SCALE_ROWS = TILE * SCALE_BYTES // HEAD_DIM
"""A tile's scales, as rows of 128 bytes."""
NOTE_WORDS = 4
_MOST_COLUMNS = 128
"""Of one product: a thread has half as many results, and a quarter as many weights."""
_OTHER_BYTES = 2048
OVERRIDES: dict = {}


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
    query_stages: int
    ctas: int
    gap: int
    """See `Schedule.gap`."""
    registers: tuple[int, int] | None
    """Of a producer's thread and of a consumer's, if they differ."""
    prefetch: int = 0
    """Tiles that a CTA asks L2 for while the previous kernel runs; at most 32."""
    reads_once: bool = False
    """No other group needs the keys, so they need not push the scores out of L2."""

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


def _rows_at_once(heads: int, rows: int) -> int:
    return next(n for n in (4, 2, 1) if n * heads <= _MOST_COLUMNS and n <= bucket(rows))


def choose(device: Device, heads: int, rows_per_request: int, is_small: bool) -> TileConfig:
    o = OVERRIDES
    at_once = _rows_at_once(heads, rows_per_request)
    parts = groups.even_size(-(-rows_per_request // at_once), o.get("parts", 4 if at_once == 2 else 3))
    consumers = o.get("consumers", max(parts, 2))
    tiles = o.get("tiles", 4 if parts == 3 else 2)
    query_bytes, stage_bytes = parts * at_once * heads * HEAD_DIM, tiles * TILE * (HEAD_DIM + SCALE_BYTES)
    slots = o.get("slots", 2)
    stages = min(
        (device.shared_bytes - _OTHER_BYTES - slots * query_bytes) // stage_bytes,
        o.get("stages", 4 if parts < 3 else 8),
    )
    registers = o.get("registers", {3: (56, 152), 4: (32, 112)}.get(parts))
    return TileConfig(
        heads,
        at_once,
        parts,
        consumers,
        tiles,
        stages,
        slots,
        device.multiprocessors * o.get("ctas", 1),
        o.get("gap", 2),
        registers,
        o.get("prefetch", 16 * (rows_per_request <= 16)),
        rows_per_request <= parts * at_once,
    )
