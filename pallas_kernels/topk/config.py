"""How many threads and CTAs select from a row, and when the row is first reduced to the maxima of its segments.

Measured on an H100; no choice changes a result. The "load" is the number of rows for each multiprocessor, as a power of
two. Under a light load a row is spread over a cluster, to cut latency. Under a heavy one, small teams take turns.
"""

import dataclasses
from typing import NamedTuple

from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.gpu.devices import Device

_OTHER_WORDS = 2**14
"""Bounds the shared memory of a selection, less its maxima."""
_LONGEST_WITHOUT_CLUSTER, _LONGEST_CACHED_WITHOUT_CLUSTER = 8192, 4096
"""Up to here a cluster's barriers cost more than it saves."""
_LEAST_PART, _LEAST_CACHED_PART = 2048, 16384
"""Of a row, for a CTA. The second holds for scores in L2 once the load reaches `_BUSY`."""
_BUSY, _CROWDED = 1 / 4, 16
"""Loads. From the second on, many long rows queue for each multiprocessor, as in prefill."""
_LARGEST_TEAM = 16384
"""In resident scores."""
_SHORTEST_SEGMENT, _LONGEST_SEGMENT = 8, 64
_VERY_WIDE, _LONGEST_VERY_WIDE_SEGMENT = 2**22, 512
"""Longer rows have longer segments, since a search cannot count to 2^22."""
_MOST_FUSED_PART, _MOST_FUSED_ROW = 2**18, 2**20
"""One CTA cannot stream more fast enough. A kernel of its own then spreads the reduction over the whole GPU."""

_MOST_FUSED_ALONE = 3 * 2**16
"""Likewise for a CTA with a whole row, if the other rows may be short and leave the GPU idle meanwhile."""


class TeamShape(NamedTuple):
    threads: int
    octets: int
    cluster: int = 1


_FOR_SMALL_PARTS = {
    1024: TeamShape(threads=128, octets=1),
    2048: TeamShape(threads=256, octets=1),
    4096: TeamShape(threads=256, octets=2),
}
"""Teams whose registers just hold a CTA's part of a row."""


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int
    octets: int
    """Octets that a thread keeps in registers: 1, 2 or 4. What does not fit is read again in every pass."""
    cluster: int
    """CTAs that share a long row."""
    longest: int
    """An upper bound on a row's length, skew included."""
    most_k: int
    segment: int = 0
    """Positions for each maximum; 0 if there are none."""
    fused: bool = False
    """The team works the maxima out for itself."""
    usual_k: int = 0
    """What the writing of results is unrolled for, if that is less than `most_k`."""
    spare: int = 0
    """Segments that may be listed beyond the best `k`."""
    adapts: bool = False
    """A part that is short enough is searched with one octet a thread, by code of its own."""
    surveys: bool = True
    """The first histogram lies just below the row's maximum. Otherwise it spans every value; see `cut`."""

    @property
    def most_listed(self) -> int:
        return self.most_k + self.spare

    @property
    def resident(self) -> int:
        """Scores in one CTA's registers."""
        return self.threads * self.octets * 8

    @property
    def most_alone(self) -> int:
        """Up to this many scores, the first CTA of a cluster works alone."""
        return self.threads * 8 if self.adapts and self.cluster > 2 else self.resident

    @property
    def can_guess(self) -> bool:
        """With maxima too, the largest team has no registers left for a sample."""
        return not self.segment or self.resident < _LARGEST_TEAM

    @property
    def direct(self) -> int:
        """Rows up to this length are searched without their maxima."""
        return max(self.resident * self.cluster, self.segment * self.most_k)


def _load(device: Device, rows: int) -> float:
    return bucket(rows) / (bucket(device.multiprocessors + 1) // 2)


def _cluster(device: Device, load: float, length: int, cached: bool) -> int:
    if length <= (_LONGEST_CACHED_WITHOUT_CLUSTER if cached else _LONGEST_WITHOUT_CLUSTER):
        return 1
    least_part = _LEAST_CACHED_PART if cached and load >= _BUSY else _LEAST_PART
    return max(min(int(1 / load), length // least_part, device.widest_cluster), 1)


def _team(device: Device, rows: int, length: int, cached: bool) -> TeamShape:
    """For rows whose length is a power of two. `cached` says that the previous kernel has left them in L2."""
    load = _load(device, rows)
    cluster = _cluster(device, load, length, cached)
    part = max(length // cluster, min(_FOR_SMALL_PARTS))
    if part in _FOR_SMALL_PARTS:
        return _FOR_SMALL_PARTS[part]._replace(cluster=cluster)
    if load >= _CROWDED:
        return TeamShape(threads=256, octets=2)
    if cluster > 2 and load * cluster == 1:  # Large clusters leave some multiprocessors over, so not all would fit.
        return TeamShape(threads=512, octets=4, cluster=cluster // 2)
    if part > 8192:
        return TeamShape(threads=512, octets=4, cluster=cluster)
    if cluster == 16 or load > 2:
        return TeamShape(threads=256, octets=4, cluster=cluster)
    return TeamShape(threads=512, octets=2, cluster=cluster)


def _fused_team(device: Device, rows: int, length: int) -> TeamShape:
    """Enough CTAs to stream the rows at full rate, in clusters that all find room at once."""
    load = _load(device, rows)
    if load <= 1 / 32 and device.widest_cluster > 1:
        return TeamShape(threads=512, octets=1, cluster=device.widest_cluster)
    if load <= 1 / 4:
        return TeamShape(threads=256, octets=1, cluster=8)
    if load <= 1 / 2:
        return TeamShape(threads=512, octets=2, cluster=2)
    if load <= 2 and length == 8192:
        return TeamShape(threads=1024, octets=1)
    return _team(device, rows, max(length, 4096), cached=False)


def _can_fuse(device: Device, team: TeamShape, longest: int, segment: int) -> bool:
    is_quick = longest <= min(team.cluster * _MOST_FUSED_PART, _MOST_FUSED_ROW)
    words = longest // (segment * team.cluster) + _OTHER_WORDS
    return is_quick and team.cluster <= device.widest_cluster and device.resident_ctas(words) > 0


def choose(
    device: Device, rows: int, longest: int, k: int, *, given_segment: int = 0, is_ragged: bool = False
) -> Config:
    """`given_segment` is the size of the segments whose maxima the previous kernel can supply, if any.

    If `is_ragged`, only the device knows the rows' lengths.
    """
    may_stall = is_ragged and longest > _MOST_FUSED_ALONE
    longest, cached = bucket(longest), bool(given_segment)
    whole = Config(*_team(device, rows, longest, cached), longest, k)
    # A second search costs less than a second chunk; reducing the row first costs about as much.
    if longest <= whole.resident * (whole.cluster if given_segment or whole.cluster > 1 else 2):
        return whole
    # This makes the two searches about equal: among the maxima, and within the best k segments.
    most = _LONGEST_VERY_WIDE_SEGMENT if longest > _VERY_WIDE else _LONGEST_SEGMENT
    segment = given_segment or min(max(bucket(int((longest / k) ** 0.5)), _SHORTEST_SEGMENT), most)
    if longest <= 2 * segment * k:
        return whole
    searched = max(longest // segment, bucket(segment * k))
    team = _fused_team(device, rows, searched)
    if not (given_segment or (may_stall and team.cluster == 1)) and _can_fuse(device, team, longest, segment):
        return Config(*team, longest, k, segment, fused=True)
    return Config(*_team(device, rows, searched, cached), longest, k, segment)


def for_any_length(device: Device, rows: int, config: Config, *, cached: bool) -> Config:
    """For rows that may be far shorter than their bound, as a graph's are. That matters unless they are very many."""
    load = _load(device, rows)
    if load <= 1 or (cached and not config.segment):
        return dataclasses.replace(config, adapts=config.octets == 4)
    if load >= _CROWDED or not config.segment or config.fused:
        return config
    # The largest team takes all of a multiprocessor's registers, so short rows would wait their turn.
    if cached:
        return dataclasses.replace(config, threads=512, octets=1)
    if config.longest > _MOST_FUSED_PART:  # Beside such rows' maxima, what a smaller team loses on them is little.
        return dataclasses.replace(config, threads=256, octets=2, adapts=True)
    return config


def for_float_scores(device: Device, rows: int, config: Config) -> Config:
    """For an indexer's float32 scores. They need more passes than BF16 ones, so a team's barriers count for more."""
    load = _load(device, rows)
    config = dataclasses.replace(config, surveys=bool(config.segment) and load >= _BUSY)
    if (config.threads, config.octets, config.cluster) == (256, 1, 16):
        return dataclasses.replace(config, threads=512, cluster=8)
    if config.segment and 1 < load < _CROWDED:  # A multiprocessor's registers hold two of these.
        return dataclasses.replace(config, threads=256, octets=2)
    return config


def with_spare(config: Config) -> Config:
    """For float32 scores, whose first histogram leaves a few ties. Spare segments must fit the registers."""
    if not config.segment:
        return config
    room = config.resident * (config.cluster if config.fused else 1) // config.segment - config.most_k
    return dataclasses.replace(config, spare=max(min(room, config.most_k // 8), 0))


def choose_whole(device: Device, rows: int, longest: int, k: int) -> Config:
    """For rows that are searched without maxima however long they are."""
    return Config(*_team(device, rows, bucket(longest), cached=True), bucket(longest), k)
