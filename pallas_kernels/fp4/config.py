"""How the scorers fill the GPU. Measured on an H100; no choice changes a score's bits."""

import dataclasses

from pallas_kernels import groups
from pallas_kernels.fp4 import stream
from pallas_kernels.fp4.decode import HEAD_DIM, weight_words
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import Launcher
from pallas_kernels.records import Table


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    """A multiple of 8."""
    tiles: int
    """Tiles of 64 keys in a chunk: 1, 2 or 4."""
    blocks: int
    row_cost: int = 2
    """About how many chunks a block could score in the time that it takes to start on a row."""
    prefetch: bool = False
    """In a small batch, ask L2 for the first keys while the previous kernel runs."""
    rows: int = 1
    """Rows that share a decoded tile."""
    batch: int = 1
    """Rows in one tensor-core product, at most four."""
    warpgroups: int = 1
    lacking: int = 0
    """How many of the last heads the query does not have."""

    @property
    def threads(self) -> int:
        return self.warpgroups * stream.THREADS

    @property
    def stream_words(self) -> int:
        return 2 * stream.stage_words(self.tiles)

    @property
    def shared_words(self) -> dict[str, int]:
        words = {"query": self.rows * self.heads * HEAD_DIM // 2, "keys": self.warpgroups * self.stream_words}
        return words | ({"weights": self.rows * weight_words(self.heads)} if self.rows > 1 else {})


def for_rows(launcher: Launcher, heads: int, table: Table, rows: int, columns: int) -> Config:
    """Little work is cut finer, so that it still reaches every multiprocessor."""
    device = launcher.device

    def resident(tiles: int) -> int:
        return device.resident_blocks(sum(Config(heads, tiles, 0).shared_words.values()))

    work = rows * columns
    small = work <= 2048 * device.multiprocessors
    # Unless launches overlap, a small job is mostly start-up, which fewer blocks and shorter chunks reduce.
    each, most_tiles = (2, 1) if small and not launcher.overlaps else (4, 2 if small or resident(4) < 3 else 4)
    if device.capability != (9, 0):  # Registers allow no more than this, here and below.
        each, most_tiles = min(each, 3 if heads <= 32 else 2), min(most_tiles, 2)
    if heads > 48:  # Longer chunks would gain a twentieth on long rows, and lose a quarter on short ones.
        each, most_tiles = min(each, 3), min(most_tiles, 2)
    if heads > 32 and not stream.has_runs(table):
        most_tiles = min(most_tiles, 2)
    blocks = min(each, resident(most_tiles)) * device.multiprocessors
    tiles = 1 if work <= 64 * blocks else most_tiles
    return Config(heads, tiles, blocks, prefetch=launcher.overlaps)


def for_groups(device: Device, heads: int, rows: int) -> Config:
    """A block of three warpgroups holds them to 168 registers, which are enough only with `wgmma`."""
    warpgroups, most = (3, 4) if device.capability == (9, 0) else (2, 2)
    batch, tiles = groups.even_size(rows, min(128 // heads, most)), 2 if device.shared_bytes > 2**17 else 1
    return Config(heads, tiles, device.multiprocessors, row_cost=3, rows=rows, batch=batch, warpgroups=warpgroups)


def most_rows(device: Device, heads: int, table: Table) -> int:
    """As many as registers and shared memory hold."""
    limit = min(384 // heads, 12 if stream.has_runs(table) else 8)
    sizes = range(limit if device.capability == (9, 0) else min(192 // heads, 6), 0, -1)
    return next(n for n in sizes if device.resident_blocks(sum(for_groups(device, heads, n).shared_words.values())))
