"""Chooses which rows are taken whole and which are split, and launches them. No choice here changes a bit."""

import dataclasses

from pallas_kernels import checks
from pallas_kernels.attention import join, plain, tiled
from pallas_kernels.attention.lists import Lists
from pallas_kernels.attention.softmax import THREADS, Shelf, Team
from pallas_kernels.attention.work import FEW_HEADS, Config, Results, Work
from pallas_kernels.gpu.buffer import Buffer, Size, elementwise
from pallas_kernels.gpu.launcher import Launcher, Resources, bind

_CONFIGS = Config(FEW_HEADS), Config(32), Config(32, teams=2)
_LEAST_TILES = 2
"""Of a segment."""
_WORTH_A_WAVE = 6
"""So many tenths of a wave of CTAs are quicker whole than split."""
_MOST_PREFETCHING_WAVES = 8
"""More rows are a prefill, whose keys are in L2 already."""


def _most_segments(group: int) -> int:
    """Joining costs in proportion to the heads. This, unlike the rest, is part of what defines a row's bits."""
    return 8 if group <= 32 else 4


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
        return max(-(-self.tiles // _most_segments(self.group)), _LEAST_TILES)

    @property
    def segments(self) -> int:
        return max(-(-self.tiles // self.tiles_each), 1)

    def parts(self, config: Config) -> int:
        """CTAs for a whole row."""
        return self.kv_heads * -(-self.group // (config.heads * config.teams))


def _is_tiled(launcher: Launcher) -> bool:
    return launcher.device.capability == (9, 0) and not launcher.interpreted


def _ctas(launcher: Launcher, call: Call) -> int:
    """That run at once. Registers limit the plain kernel to two a multiprocessor."""
    device = launcher.device
    each = 1 if _is_tiled(launcher) else min(device.resident_ctas(sum(plain.shared_words(call.lists).values())), 2)
    return device.multiprocessors * each


def _configs(launcher: Launcher, call: Call) -> list[Config]:
    """From the fewest heads to the most. Two teams leave room for one producer, which cannot widen FP8 in time."""
    if not _is_tiled(launcher):
        return [Config(FEW_HEADS)]
    return [x for x in _CONFIGS if x.teams == 1 or not call.lists.is_fp8]


def launch(launcher: Launcher, call: Call) -> None:
    checks.aligned("q", call.q)
    checks.aligned("out", call.out, 4)
    rows, ctas = call.q.shape[0], _ctas(launcher, call)
    configs = _configs(launcher, call)
    widest = next((x for x in configs if x.heads * x.teams >= call.group), configs[-1])
    in_a_wave = max(ctas // call.parts(widest), 1)
    rest = rows % in_a_wave
    if call.segments == 1 or 10 * rest >= _WORTH_A_WAVE * in_a_wave:
        rest = 0
    if rows > rest:
        _launch_rows(launcher, call, widest, 0, rows - rest)
    if rest:
        narrow = (x for x in configs[: configs.index(widest)] if rest * call.parts(x) * call.segments <= ctas)
        _launch_rows(launcher, call, dataclasses.replace(next(narrow, widest), is_split=True), rows - rest, rest)


def _is_paired(launcher: Launcher, call: Call, config: Config, jobs: int) -> bool:
    """A narrow tile's products are short, so a team mostly waits on its own softmax, unless another CTA fills in."""
    fits = _is_tiled(launcher) and tiled.is_narrow(call.lists) and config.heads == FEW_HEADS
    return fits and not call.lists.is_fp8 and jobs > launcher.device.multiprocessors


def _launch_rows(launcher: Launcher, call: Call, config: Config, first: int, rows: int) -> None:
    wholes, pieces, is_tiled = rows * call.parts(config), len(call.lists.value_pieces), _is_tiled(launcher)
    jobs = wholes * (call.segments if config.is_split else 1)
    config = dataclasses.replace(config, is_paired=_is_paired(launcher, call, config, jobs))
    ctas, shelves = min(jobs, _ctas(launcher, call) * (1 + config.is_paired)), None
    if not (is_tiled and tiled.has_own_shelf(config, call.lists)):
        shape = jobs if config.is_split else ctas, config.teams, Shelf.words(config.heads, pieces)
        shelves = launcher.empty(shape, "float32")
    outputs = [x for x in (call.out, call.lse) if x]
    results = Results(
        call.out, call.lse, elementwise(call.sink), Size(first), Size(call.kv_heads), Size(call.group),
        call.value_scale, config,
    )  # fmt: skip
    prefetches = 1 if jobs <= _MOST_PREFETCHING_WAVES * ctas else 0
    sizes = Size(jobs), Size(ctas), Size(call.segments), Size(call.tiles_each), Size(prefetches)
    own = dataclasses.replace(results, out=None, lse=None, sink=None) if config.is_split else results
    work = Work(call.q, call.lists, own, shelves, *sizes, call.scale)
    updates = [] if config.is_split else outputs
    if is_tiled:
        launcher.in_tiles(
            bind(tiled.attend_in_tiles, work=work),
            tiled.shared(config, call.lists),
            grid=ctas,
            warpgroups=config.teams + tiled.roles(config, call.lists).producers,
            writes=[shelves],
            updates=updates,
            auto_barriers=False,
        )
    else:
        resources = Resources(THREADS, shared=plain.shared_words(call.lists))
        launcher.per_thread(bind(plain.attend, work=work), resources, grid=ctas, writes=[shelves], updates=updates)
    if config.is_split and shelves:
        kernel = bind(join.join_segments, results=results, shelves=shelves, segments=int(call.segments), pieces=pieces)
        resources = Resources(THREADS, shared={"exchange": Team.exchange_words(config.heads)})
        launcher.per_thread(kernel, resources, grid=wholes * config.teams * pieces, updates=outputs)
