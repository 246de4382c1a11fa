"""Fills a stage of shared memory with a tile's keys.

FP8 is copied to shared memory as it is, and each thread then widens what it copied. Loads into registers could not run
as far ahead: a warp has so few scoreboards that waiting for one load means waiting for later ones too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_kernels.attention import lists, rows
from pallas_kernels.attention.lists import Lists
from pallas_kernels.attention.rows import LINE_BYTES, PART_BYTES, TILE, Operand, Row
from pallas_kernels.attention.widen import Widener
from pallas_kernels.attention.work import Job
from pallas_kernels.gpu import lanes, memory
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value


class Stage(NamedTuple):
    keys: Operand
    exist: Shared
    """A word for each key."""
    claim: Callable[[], None]
    """Waits until it is free."""


@dataclasses.dataclass(frozen=True)
class Gatherer:
    """One of the `threads` that fill a stage together. It copies FP8 to where half of the BF16 will be."""

    job: Job
    thread: Value
    threads: int

    @property
    def _numbers(self) -> list[Value]:
        return rows.numbers(self.thread, self.threads, TILE)

    @property
    def _widener(self) -> Widener:
        return Widener(self.thread)

    def _entries(self, tile: Value) -> list[Value]:
        return [self.job.listing.entry(tile, number) for number in self._numbers]

    def _rows(self, tile: Value, entries: list[Value]) -> list[Row]:
        found = (self.job.listing.row(tile, *x) for x in zip(self._numbers, entries, strict=True))
        return [row._replace(exists=row.exists & (tile < self.job.stop)) for row in found]

    def _start_stage(self, stage: Stage, found: list[Row]) -> None:
        stage.claim()
        rows.start_copies(stage.keys, self.thread, self._numbers, found)
        for number, row in zip(self._numbers, found, strict=True):
            stage.exist.store(number, lanes.pick(row.exists, 1, 0), where=self.thread & 7 == 0)

    def _start_codes(self, places: list[Shared], row: Row) -> None:
        rows.start_parts(places, self._widener.parts(row), row.exists)
        memory.commit_copies()

    def begin(self, tile: Value) -> Any:
        """What `fill` carries from tile to tile."""

    def fill(self, tile: Value, begun: Any, stage: Stage) -> Any:
        """Without FP8, it returns while its copies are under way."""
        found, widener = self._rows(tile, self._entries(tile)), self._widener
        scales = list(map(widener.load_scale, found))
        self._start_stage(stage, found)
        if not widener.parts(found[0]):
            return
        numbered = list(zip(self._numbers, found, strict=True))
        places = [[widener.chunk(stage.keys, number, x) for x in widener.parts(row)] for number, row in numbered]
        for own, row in zip(places, found, strict=True):
            self._start_codes(own, row)
        for row in self._rows(tile + 1, self._entries(tile + 1)):
            row.prefetch(self.thread & 7)
        for i, (number, row) in enumerate(numbered):
            memory.await_copies(len(found) - 1 - i)
            widener.store(stage.keys, number, row, widener.load_codes(places[i]), scales[i])


class _Begun(NamedTuple):
    entries: list[Value]
    scales: list[Value]
    next_entries: list[Value]


@dataclasses.dataclass(frozen=True)
class EarlyGatherer(Gatherer):
    """For FP8, where shared memory has room for a tray. As it takes a row from there, it sends for the next tile's."""

    tray: Shared
    """`[a thread's rows, parts, threads, 16 bytes]`."""
    step: int
    """To its next tile."""

    @staticmethod
    def tray_words(of: Lists) -> int:
        """A latent's ninth piece is never FP8."""
        return TILE * (lists.pieces(of) // 2) * LINE_BYTES // 4

    def _places(self, i: int, row: Row) -> list[Shared]:
        count, words = len(self._widener.parts(row)), PART_BYTES // 4
        return [self.tray + self.thread * words + (i * count + j) * self.threads * words for j in range(count)]

    def _send_for(self, i: int, row: Row) -> None:
        row._replace(runs=[x for x in row.runs if not x.is_fp8]).prefetch(self.thread & 7)
        self._start_codes(self._places(i, row), row)

    def begin(self, tile: Value) -> _Begun:
        entries, next_entries = self._entries(tile), self._entries(tile + self.step)
        found = self._rows(tile, entries)
        scales = list(map(self._widener.load_scale, found))
        for i, row in enumerate(found):
            self._send_for(i, row)
        return _Begun(entries, scales, next_entries)

    def fill(self, tile: Value, begun: _Begun, stage: Stage) -> _Begun:
        """Whichever set of copies it awaits, a later one for each of its rows is under way."""
        found, following = self._rows(tile, begun.entries), self._rows(tile + self.step, begun.next_entries)
        scales, later_entries = list(map(self._widener.load_scale, following)), self._entries(tile + 2 * self.step)
        self._start_stage(stage, found)
        for i, (number, row) in enumerate(zip(self._numbers, found, strict=True)):
            memory.await_copies(len(found))
            codes = self._widener.load_codes(self._places(i, row))
            self._send_for(i, following[i])
            self._widener.store(stage.keys, number, row, codes, begun.scales[i])
        memory.await_copies(len(found))
        return _Begun(begun.next_entries, scales, later_entries)
