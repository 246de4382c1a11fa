"""How the scorers fill the GPU. Measured on an H100; no choice changes a score's bits."""

import dataclasses
from typing import NamedTuple

from pallas_kernels import groups
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.gpu.memory import Global
from pallas_kernels.records import Table
from pallas_kernels.scoring import products, stream
from pallas_kernels.scoring.format import KeyFormat

_SMALL_JOB = 2048
"""Keys for each multiprocessor, up to which a launch is mostly start-up."""
_ROOM_FOR_TWO_TILES = 2**17
"""Bytes of shared memory, for the group scorer."""


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    """A multiple of 8."""
    tiles: int
    """In a chunk: 1, 2 or 4."""
    ctas: int
    gap: int = 2
    """See `Schedule.gap`."""
    prefetch: bool = False
    """In a small batch, ask L2 for the first keys while the previous kernel runs."""
    rows: int = 1
    """Rows that share a widened tile."""
    rows_at_once: int = 1
    """In one tensor-core product, at most four."""
    warpgroups: int = 1
    lacking: int = 0
    """How many of the last heads the query does not have."""

    @property
    def threads(self) -> int:
        return self.warpgroups * stream.THREADS

    @property
    def real_heads(self) -> int:
        return self.heads - self.lacking

    @property
    def chunk(self) -> int:
        """Keys."""
        return self.tiles * stream.TILE

    def stream_words(self, key_format: KeyFormat) -> int:
        return 2 * stream.stage_words(self.tiles, key_format)

    def shared_words(self, key_format: KeyFormat) -> dict[str, int]:
        queries = self.rows * products.query_words(self.heads)
        words = {"query": queries, "keys": self.warpgroups * self.stream_words(key_format)}
        return words | ({"weights": self.rows * products.weight_words(self.heads)} if self.rows > 1 else {})

    def resident_ctas(self, device: Device, key_format: KeyFormat) -> int:
        return device.resident_ctas(sum(self.shared_words(key_format).values()))


class _Limit(NamedTuple):
    ctas: int
    """On a multiprocessor."""
    tiles: int


def for_rows(launcher: Launcher, key_format: KeyFormat, heads: int, table: Table[Global], keys: int) -> Config:
    """For `keys` in all rows. Little work is cut finer, so that it still reaches every multiprocessor."""
    device = launcher.device

    def resident(tiles: int) -> int:
        return Config(heads, tiles, ctas=0).resident_ctas(device, key_format)

    is_small = keys <= _SMALL_JOB * device.multiprocessors
    limits = [_Limit(ctas=4, tiles=2 if is_small or resident(4) < 3 else 4)]
    if is_small and not launcher.overlaps:  # Start-up is not hidden, and fewer CTAs and shorter chunks reduce it.
        limits.append(_Limit(ctas=2, tiles=1))
    if device.capability != (9, 0):  # Without `wgmma` the registers allow no more.
        limits.append(_Limit(ctas=3 if heads <= 32 else 2, tiles=2))
    if heads > 48:  # Longer chunks would gain a twentieth on long rows, and lose a quarter on short ones.
        limits.append(_Limit(ctas=3, tiles=2))
    if heads > 32 and not stream.has_runs(table):  # An entry for every key takes registers too.
        limits.append(_Limit(ctas=4, tiles=2))
    most = _Limit(*map(min, zip(*limits, strict=True)))
    ctas = min(most.ctas, resident(most.tiles)) * device.multiprocessors
    return Config(heads, 1 if keys <= stream.TILE * ctas else most.tiles, ctas, prefetch=launcher.overlaps)


class _Registers(NamedTuple):
    """What a CTA of the group scorer has registers for. "Columns" are heads times rows."""

    warpgroups: int
    rows_at_once: int
    rows: int
    columns: int
    columns_at_once: int = 128


def _registers(device: Device) -> _Registers:
    """Three warpgroups get 168 registers a thread, which are enough only with `wgmma`."""
    if device.capability == (9, 0):
        return _Registers(warpgroups=3, rows_at_once=4, rows=12, columns=384)
    return _Registers(warpgroups=2, rows_at_once=2, rows=6, columns=192)


_MOST_ROWS_WITHOUT_RUNS = 8


def for_groups(device: Device, heads: int, rows: int) -> Config:
    room = _registers(device)
    at_once = groups.even_size(rows, min(room.columns_at_once // heads, room.rows_at_once))
    tiles = 2 if device.shared_bytes > _ROOM_FOR_TWO_TILES else 1
    ctas = device.multiprocessors
    return Config(heads, tiles, ctas, gap=3, rows=rows, rows_at_once=at_once, warpgroups=room.warpgroups)


def most_rows(device: Device, key_format: KeyFormat, heads: int, table: Table[Global]) -> int:
    """In a group: as many as registers and shared memory hold."""
    room = _registers(device)
    most = min(room.columns // heads, room.rows, room.rows if stream.has_runs(table) else _MOST_ROWS_WITHOUT_RUNS)
    return next(n for n in range(most, 0, -1) if for_groups(device, heads, n).resident_ctas(device, key_format))
