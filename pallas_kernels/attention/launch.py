"""Chooses which rows are taken whole and which are split, and launches them."""

import dataclasses

from pallas_kernels import checks
from pallas_kernels.attention import join, plain, tiled
from pallas_kernels.attention.lists import Lists
from pallas_kernels.attention.shelf import Shelf
from pallas_kernels.attention.teams import THREADS
from pallas_kernels.attention.work import FEW_HEADS, Config, Results, Work
from pallas_kernels.gpu.buffer import Buffer, Size, elementwise
from pallas_kernels.gpu.launcher import Launcher, Resources, bind

_HEADS = FEW_HEADS, 32, 64
"""Of a CTA."""
_LEAST_TILES = 2
"""Of a segment."""
_WORTH_A_WAVE = 6
"""So many tenths of a wave of CTAs are quicker whole than split."""


def _most_segments(group: int, is_narrow: bool) -> int:
    """Joining costs in proportion to heads and channels. Of all choices here, only this changes a row's bits."""
    by_heads = {8: 16, 16: 12 if is_narrow else 8, 32: 8}
    return next((count for heads, count in by_heads.items() if group <= heads), 4)


@dataclasses.dataclass(frozen=True)
class Call:
    q: Buffer
    lists: Lists
    tiles: int
    kv_heads: int
    scale: float
    value_scale: float
    sink: Buffer | None
    out: Buffer
    lse: Buffer | None

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.kv_heads

    @property
    def tiles_each(self) -> int:
        return max(-(-self.tiles // _most_segments(self.group, tiled.is_narrow(self.lists))), _LEAST_TILES)

    @property
    def segments(self) -> int:
        return max(-(-self.tiles // self.tiles_each), 1)

    def parts(self, heads: int) -> int:
        """CTAs for a whole row."""
        return self.kv_heads * -(-self.group // heads)


def _is_tiled(launcher: Launcher) -> bool:
    return launcher.device.capability == (9, 0) and not launcher.interpreted


def _ctas(launcher: Launcher, call: Call) -> int:
    """That run at once. Registers limit the plain kernel to two a multiprocessor."""
    device = launcher.device
    each = 1 if _is_tiled(launcher) else min(device.resident_ctas(sum(plain.shared_words(call.lists).values())), 2)
    return device.multiprocessors * each


def _heads(launcher: Launcher, call: Call) -> tuple[int, ...]:
    """The choices, up to the first that has a KV head's whole group."""
    choices = _HEADS[: 1 if not _is_tiled(launcher) else 2 if tiled.is_narrow(call.lists) else None]
    return choices[: 1 + sum(x < call.group for x in choices)]


def launch(launcher: Launcher, call: Call) -> None:
    checks.aligned("q", call.q)
    checks.aligned("out", call.out, 4)
    rows, ctas, choices = call.q.shape[0], _ctas(launcher, call), _heads(launcher, call)
    in_a_wave = max(ctas // call.parts(choices[-1]), 1)
    rest = rows % in_a_wave
    if call.segments == 1 or 10 * rest >= _WORTH_A_WAVE * in_a_wave:
        rest = 0
    if rows > rest:
        _launch_rows(launcher, call, Config(choices[-1]), 0, rows - rest)
    if rest:
        heads = next((x for x in choices if rest * call.parts(x) * call.segments <= ctas), choices[-1])
        _launch_rows(launcher, call, Config(heads, is_split=True), rows - rest, rest)


def _is_paired(launcher: Launcher, call: Call, config: Config, jobs: int) -> bool:
    """A narrow tile's products are short, so a scorer mostly waits on its own softmax, unless another CTA fills in."""
    fits = _is_tiled(launcher) and tiled.is_narrow(call.lists) and config.heads == FEW_HEADS
    return fits and not call.lists.is_fp8 and jobs > launcher.device.multiprocessors


def _launch_rows(launcher: Launcher, call: Call, config: Config, first: int, rows: int) -> None:
    wholes, pieces, is_tiled = rows * call.parts(config.heads), len(call.lists.value_pieces), _is_tiled(launcher)
    jobs = wholes * (call.segments if config.is_split else 1)
    config = dataclasses.replace(config, is_paired=_is_paired(launcher, call, config, jobs))
    room = _ctas(launcher, call) * (1 + config.is_paired)
    share = -(-jobs // room)
    ctas, shelves = -(-jobs // share) if config.is_split else min(jobs, room), None
    if config.is_split or not is_tiled or tiled.shelves_totals(config):
        shelves = launcher.empty((jobs if config.is_split else ctas, Shelf.words(config.heads, pieces)), "float32")
    outputs = [x for x in (call.out, call.lse) if x]
    results = Results(
        call.out, call.lse, elementwise(call.sink), Size(first), Size(call.kv_heads), Size(call.group),
        call.value_scale, config,
    )  # fmt: skip
    sizes = Size(wholes), Size(ctas), Size(share), Size(call.segments), Size(call.tiles_each)
    own = dataclasses.replace(results, out=None, lse=None, sink=None) if config.is_split else results
    work = Work(call.q, call.lists, own, shelves, *sizes, scale=call.scale)
    updates = [] if config.is_split else outputs
    if is_tiled:
        launcher.in_tiles(
            bind(tiled.attend_in_tiles, work=work),
            tiled.shared(config, call.lists),
            grid=ctas,
            warpgroups=tiled.crew(config, call.lists).warpgroups,
            writes=[shelves],
            updates=updates,
            auto_barriers=False,
        )
    else:
        resources = Resources(THREADS, shared=plain.shared_words(call.lists, config.heads))
        launcher.per_thread(bind(plain.attend, work=work), resources, grid=ctas, writes=[shelves], updates=updates)
    if config.is_split and shelves:
        kernel = bind(join.join_segments, results=results, shelves=shelves, segments=int(call.segments), pieces=pieces)
        launcher.per_thread(kernel, Resources(THREADS), grid=wholes * pieces, updates=outputs)
