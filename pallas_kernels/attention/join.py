"""The kernel that joins the segments of split rows. A CTA has one piece of one team's heads."""

from pallas_kernels.attention.shelf import Shelf
from pallas_kernels.attention.teams import Team
from pallas_kernels.attention.work import Results
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global


def join_segments(cta: Cta, *, results: Results, shelves: Global, segments: int, pieces: int) -> None:
    whole, team = lanes.divide(cta.index, pieces), Team.of(results.config.heads, cta.thread)
    piece, target = cta.index - whole * pieces, results.target(results.place(whole))
    mine = [Shelf(shelves[whole * segments + i], team, piece, target.heads) for i in range(segments)]
    lanes.await_previous_kernel()
    (softmax, sums), *others = [(x.load_softmax(), x.load(0)) for x in mine]
    for later, its_sums in others:
        softmax, factors = softmax.joined(later)
        sums = factors.join(sums, its_sums)
    target.store(team, piece, 0, sums, softmax.finish(team, target, piece == 0))
