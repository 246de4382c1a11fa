"""How the scorers fill the GPU. Measured on an H100; no choice changes a score's bits."""

import dataclasses

from pallas_kernels.fp4 import stream
from pallas_kernels.fp4.decode import HEAD_DIM, weight_words
from pallas_kernels.gpu.kernel import Launcher
from pallas_kernels.records import Table


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    tiles: int
    """Tiles of 64 keys in a chunk: 1, 2 or 4."""
    stages: int
    """Chunks in shared memory; all but one are in flight."""
    blocks: int
    prefetch: bool = False
    rows: int = 1
    """Rows that share a decoded tile."""
    batch: int = 1
    """Rows in one tensor-core product, at most four."""
    warpgroups: int = 1

    @property
    def threads(self) -> int:
        return self.warpgroups * stream.THREADS

    @property
    def stream_words(self) -> int:
        return self.stages * stream.stage_words(self.tiles)

    @property
    def shared_words(self) -> dict[str, int]:
        words = {"query": self.rows * self.heads * HEAD_DIM // 2, "keys": self.warpgroups * self.stream_words}
        return words | ({"weights": self.rows * weight_words(self.heads)} if self.rows > 1 else {})


def for_rows(launcher: Launcher, heads: int, table: Table, rows: int, columns: int) -> Config:
    """Little work is cut finer, so that it still reaches every multiprocessor."""
    # Unless launches overlap, starting the last two blocks of each multiprocessor costs a small job more than it gains.
    each = 4 if launcher.overlaps or rows * columns > 2**18 else 2
    most_tiles = 4
    if heads > 32 and not stream.has_runs(table):  # With an entry for each key, this needs over 128 registers.
        each, most_tiles = min(each, 3), 2
    blocks = each * launcher.device.multiprocessors
    tiles = 1 if rows * columns <= 64 * blocks else 2 if rows * columns <= 512 * blocks else most_tiles
    return Config(heads, tiles, 2, blocks, prefetch=launcher.overlaps and rows <= 8)


def most_rows(heads: int) -> int:
    return min(384 // heads, 12)


def for_groups(launcher: Launcher, heads: int, rows: int) -> Config:
    batches = -(-rows // min(128 // heads, 4))
    return Config(heads, 2, 2, launcher.device.multiprocessors, rows=rows, batch=-(-rows // batches), warpgroups=3)
