"""How the scorers fill the GPU. Measured on an H100 and an H200; no choice changes a score's bits."""

import dataclasses
from typing import NamedTuple

from pallas_kernels import groups
from pallas_kernels.gpu import tensor_core
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.gpu.memory import Global
from pallas_kernels.records import Table
from pallas_kernels.scoring import plain_queries, queries, stream
from pallas_kernels.scoring.context import Context
from pallas_kernels.scoring.format import IntegerFormat, KeyFormat, PlainFormat
from pallas_kernels.scoring.pages import Cache

_SMALL_JOB = 2048
"""Keys for each multiprocessor, up to which a launch is mostly start-up."""
_KEYS_SHARE = 3
"""The group scorer's keys may take one part in so many of the shared memory."""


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
    lone_rows: bool = False
    """A group of one row gets a product of its own width."""
    warpgroups: int = 1
    integers: bool = False
    """Products are in INT8 wherever that is exact."""
    lacking: int = 0
    """How many of the last heads the query does not have."""

    @property
    def threads(self) -> int:
        return self.warpgroups * stream.THREADS

    @property
    def products(self) -> int:
        """For each tile of a full group."""
        return -(-self.rows // self.rows_at_once)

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
        words = {"keys": self.warpgroups * self.stream_words(key_format)}
        if self.warpgroups > 1:  # Only the group scorer has several.
            words |= {"sums": self.threads // 32, "ones": tensor_core.ONES_WORDS}
        rows = self.products * self.rows_at_once
        if isinstance(key_format, PlainFormat):
            return words | plain_queries.shared_words(rows, self.heads, key_format.operand)
        return words | queries.shared_words(rows, self.heads, self.integers)

    def resident_ctas(self, device: Device, key_format: KeyFormat) -> int:
        return device.resident_ctas(sum(self.shared_words(key_format).values()))


def _has_integers(device: Device, key_format: KeyFormat) -> bool:
    return device.capability == (9, 0) and isinstance(key_format, IntegerFormat)


def is_small(device: Device, keys: int) -> bool:
    return keys <= _SMALL_JOB * device.multiprocessors


class _Limit(NamedTuple):
    ctas: int
    """On a multiprocessor."""
    tiles: int


def for_rows(launcher: Launcher, cache: Cache[Buffer], heads: int, context: Context, keys: int) -> Config:
    """For `keys` in all rows. Little work is cut finer, so that it still reaches every multiprocessor."""
    device, key_format = launcher.device, cache.format

    def resident(tiles: int) -> int:
        return Config(heads, tiles, ctas=0).resident_ctas(device, key_format)

    limits = [_Limit(ctas=4, tiles=2 if resident(4) < 3 else 4)]
    if is_small(device, keys):  # Fewer CTAs and shorter chunks start sooner, which counts most if nothing hides it.
        limits.append(_Limit(ctas=2, tiles=2 if launcher.overlaps else 1))
    if device.capability != (9, 0):  # Without `wgmma` the registers allow no more.
        limits.append(_Limit(ctas=3 if heads <= 32 else 2, tiles=2))
    if heads > 48:  # Longer chunks would gain a twentieth on long rows, and lose a quarter on short ones.
        limits.append(_Limit(ctas=3, tiles=2))
    if heads > 32 and not stream.has_runs(context.table, cache.page_size):
        limits.append(_Limit(ctas=4, tiles=2))  # An entry for every key takes registers too.
    most = _Limit(*map(min, zip(*limits, strict=True)))
    ctas = min(most.ctas, resident(most.tiles)) * device.multiprocessors
    # Candidate lists are always this short, but tables too seldom to be worth more kernels.
    tiles = 1 if keys <= stream.TILE * ctas and context.candidates is not None else most.tiles
    return Config(heads, tiles, ctas, prefetch=launcher.overlaps)


class _Registers(NamedTuple):
    """What a CTA of the group scorer has registers for. "Columns" are heads times rows."""

    warpgroups: int
    rows_at_once: int
    rows: int
    columns: int
    columns_at_once: int = 128


def _registers(device: Device, key_format: KeyFormat) -> _Registers:
    """Four warpgroups get 128 registers a thread, which are enough only with `wgmma`. Wider products would spill."""
    if device.capability == (9, 0):
        return _Registers(warpgroups=4, rows_at_once=4, rows=12, columns=384, columns_at_once=64)
    is_plain = isinstance(key_format, PlainFormat)  # Its keys and weights take more.
    return _Registers(warpgroups=2, rows_at_once=2, rows=6, columns=192, columns_at_once=64 if is_plain else 128)


_MOST_ROWS_WITHOUT_RUNS = 8
_GROUP_START = 10
"""The tiles that a CTA could score in the time that it takes to start on a group, and for its warpgroups to end."""


def for_groups(
    launcher: Launcher, key_format: KeyFormat, heads: int, rows: int, is_ragged: bool = False, is_small: bool = False
) -> Config:
    device = launcher.device
    room = _registers(device, key_format)
    at_once = groups.even_size(rows, min(room.columns_at_once // heads, room.rows_at_once))
    bytes_for_two_tiles = 4 * Config(heads, tiles=2, ctas=0).stream_words(key_format) * room.warpgroups
    tiles = 2 if bytes_for_two_tiles <= device.shared_bytes // _KEYS_SHARE and not is_small else 1
    return Config(
        heads,
        tiles,
        ctas=device.multiprocessors,
        gap=_GROUP_START // tiles,
        prefetch=launcher.overlaps and not is_ragged,
        rows=rows,
        rows_at_once=at_once,
        lone_rows=is_ragged and at_once > 1,
        warpgroups=room.warpgroups,
        integers=_has_integers(device, key_format),
    )


def most_rows(launcher: Launcher, cache: Cache[Buffer], heads: int, table: Table[Global]) -> int:
    """In a group: as many as registers and shared memory hold."""
    device, key_format = launcher.device, cache.format
    room = _registers(device, key_format)
    most = min(room.columns // heads, room.rows)
    if not stream.has_runs(table, cache.page_size):
        most = min(most, _MOST_ROWS_WITHOUT_RUNS)

    def fits(rows: int) -> bool:
        return device.holds(for_groups(launcher, key_format, heads, rows).shared_words(key_format))

    return next(filter(fits, range(most, 0, -1)))


def groups_suit_lone_rows(device: Device, key_format: KeyFormat, heads: int) -> bool:
    """With so many heads INT8 pays even for one row, and only the group scorer has the registers for it."""
    return heads > 48 and _has_integers(device, key_format)


MOST_SHARING_GAIN = 3


def sharing_gain(rows: int) -> float:
    """About how many times faster a row's keys are scored in a group of so many rows than alone."""
    return 1 if rows == 1 else 1.5 if rows < 4 else 2 if rows < 8 else MOST_SHARING_GAIN
