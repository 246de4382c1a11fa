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


@dataclasses.dataclass(frozen=True)
class Destination:
    """One row of each output that has it."""

    row: Value
    outputs: Sequence[Global | None]
    words: Mapper = lambda picks, _: [picks]
    last: Value = -1
    """Unless negative, it follows the picks."""

    def _store(self, output: Global, column: Value, word: Value, where: Value) -> None:
        output.at(self.row, column).store(output.dtype.itemsize, [word], where=where & (self.row < output.shape[0]))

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
        for output in filter(None, self.outputs):
            self._pad(team, output, winners.total)

    def _write_winners(self, team: Team, winners: Winners, position: Callable[[Value], Value], at_once: int) -> None:
        threads = team.config.threads

        @lanes.for_each(team.cta.thread, winners.here, at_once * threads)
        def _(start: Value) -> None:
            indices = [start + i * threads for i in range(at_once)]
            exist: list[Value] = [index < winners.here for index in indices]
            results = self.words([position(lanes.least(index, winners.here - 1)) for index in indices], exist)
            for output, words in zip(self.outputs, results, strict=True):
                if output is not None and words is not None:
                    for index, word, exists in zip(indices, words, exist, strict=True):
                        self._store(output, winners.before + index, word, exists)

    def _pad(self, team: Team, output: Global, total: Value) -> None:
        """With -1 or -inf, by the team's first CTA."""
        padding, cta = packed.NEGATIVE_INFINITY.get(output.dtype.name, -1), team.cta

        @lanes.for_each(total + cta.thread, lanes.pick(cta.member == 0, output.shape[1], 0), team.config.threads)
        def _(column: Value) -> None:
            self._store(output, column, lanes.pick((column == total) & (self.last >= 0), self.last, padding), True)
