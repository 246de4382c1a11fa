"""The kernel that joins the segments of split rows. A CTA has one piece of one team's heads."""

import functools

from pallas_kernels.attention.softmax import Shelf, Summary, Team
from pallas_kernels.attention.work import Results
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global


def join_segments(cta: Cta, *, results: Results, shelves: Global, segments: int, pieces: int) -> None:
    config, unit = results.config, lanes.divide(cta.index, pieces)
    whole, piece = lanes.divide(unit, config.teams), cta.index - unit * pieces
    team, index = Team(config.heads, 0, cta.thread, cta.shared.exchange), unit - whole * config.teams
    lanes.await_previous_kernel()
    summaries = [Shelf(shelves[whole * segments + i][index], team).load([piece]) for i in range(segments)]
    team.finish(functools.reduce(Summary.joined, summaries), results.target(results.place(whole), index), piece)
