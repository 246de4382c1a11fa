"""Writes a row's results: what each winner stands for, and then the padding."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jax import lax

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.collect import Winners
from pallas_kernels.topk.team import Team

_MOST_IN_FLIGHT = 4
"""Winners that a thread takes at once, so that their reads of a table overlap."""

type Mapper = Callable[[list[Value], list[Value]], Sequence[Sequence[Value] | None]]
"""`map(picks, which of them exist)` gives, for each output, the word to store for each pick."""


def shifted(picks: list[Value], offset: Value | None) -> list[Value]:
    """-1 where a sum would not fit an int32. An int64 offset beyond either end was saturated."""
    if offset is None:
        return picks
    return [lanes.pick((offset > lanes.INT_MIN) & (offset < lanes.INT_MAX - x), x + offset, -1) for x in picks]


@dataclasses.dataclass(frozen=True)
class Destination:
    """One row of each output that has it."""

    row: Value
    outputs: Sequence[Global | None]
    words: Mapper = lambda picks, _: [picks]
    last: Value = -1
    """Unless negative, it follows the picks."""

    def _store(self, output: Global, column: Value, word: Value, where: Value) -> None:
        size = output.dtype.itemsize
        words = [word, word >> 31] if size == 8 else [word]
        output.at(self.row, column).store(size, words, where=where & (self.row < output.shape[0]))

    def write_picks(self, columns: Sequence[Value], picks: list[Value], exist: list[Value]) -> None:
        for output, words in zip(self.outputs, self.words(picks, exist), strict=True):
            if output is not None and words is not None:
                for column, word, exists in zip(columns, words, exist, strict=True):
                    self._store(output, column, word, exists)

    def pad(self, total: Value, thread: Value, threads: int, where: Value = True) -> None:
        """With -1 or -inf, after the `total` picks."""
        for output in filter(None, self.outputs):
            padding = packed.NEGATIVE_INFINITY.get(output.dtype.name, -1)

            @lanes.for_each(total + thread, lanes.pick(where, output.shape[1], 0), threads)
            def _(column: Value, output: Global = output, padding: int = padding) -> None:
                self._store(output, column, lanes.pick((column == total) & (self.last >= 0), self.last, padding), True)

    def write(self, team: Team, winners: Winners, position: Callable[[Value], Value]) -> None:
        """`position(i)` is that of the CTA's i-th winner."""
        config = team.config

        def in_flight(k: int) -> int:
            return min(-(-max(k, 1) // config.threads), _MOST_IN_FLIGHT)

        usual, most = in_flight(config.usual_k or config.most_k), in_flight(config.most_k)
        write = functools.partial(self._write_winners, team, winners, position)
        if usual == most:
            write(usual)
        else:  # Room for more would slow the usual `k` down.
            lax.cond(winners.here > usual * config.threads, lambda: write(most), lambda: write(usual))
        self.pad(winners.total, team.cta.thread, config.threads, where=team.cta.member == 0)

    def _write_winners(self, team: Team, winners: Winners, position: Callable[[Value], Value], at_once: int) -> None:
        threads = team.config.threads

        @lanes.for_each(team.cta.thread, winners.here, at_once * threads)
        def _(start: Value) -> None:
            indices = [start + i * threads for i in range(at_once)]
            exist: list[Value] = [index < winners.here for index in indices]
            picks = [position(lanes.least(index, winners.here - 1)) for index in indices]
            self.write_picks([winners.before + index for index in indices], picks, exist)
