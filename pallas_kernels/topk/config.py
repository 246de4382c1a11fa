"""How many threads and blocks rank a row, and when the row is first reduced to group maxima. Measured on an H100."""

import dataclasses

from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import bucket

_OTHER_WORDS = 2**14
"""Bounds the shared memory of a selection, less its maxima."""
_CROWDED_TEAM = 256, 2
"""Threads and octets where many long rows queue for each multiprocessor, as in prefill."""
_LONGEST_WITHOUT_CLUSTER = 8192
"""For scores that need not be in L2. Up to here a cluster's barriers cost more than it saves."""


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int
    octets: int
    """Octets that a thread keeps in registers: 1, 2 or 4. What does not fit is read again in every pass."""
    cluster: int
    """Blocks that share a long row."""
    longest: int
    """An upper bound on a row's length, skew included."""
    most_k: int
    group: int = 0
    """Positions per group maximum; 0 if there are none."""
    fused: bool = False
    """The team works the maxima out for itself."""
    usual_k: int = 0
    """What the writing of results is unrolled for, if that is less than `most_k`."""

    @property
    def resident(self) -> int:
        """Keys in one block's registers. Up to this many, the first block of a cluster works alone."""
        return self.threads * self.octets * 8

    @property
    def direct(self) -> int:
        """Rows up to this length are ranked without their maxima."""
        return max(self.resident * self.cluster, self.group * self.most_k)


def _rows_per_multiprocessor(device: Device, rows: int) -> float:
    return bucket(rows) / (bucket(device.multiprocessors + 1) // 2)


def _team(device: Device, rows: int, keys: int, cached: bool) -> tuple[int, int, int]:
    """The threads, octets and cluster size for rows of `keys`. Those `cached` in L2 gain less from a cluster."""
    load = _rows_per_multiprocessor(device, rows)
    least_share = 16384 if cached and load >= 1 / 4 else 2048
    is_short = keys <= (4096 if cached else _LONGEST_WITHOUT_CLUSTER)
    cluster = 1 if is_short else max(min(int(1 / load), keys // least_share, device.widest_cluster), 1)
    share = max(keys // cluster, 1024)
    if share <= 4096:
        return *{1024: (128, 1), 2048: (256, 1), 4096: (256, 2)}[share], cluster
    if load >= 16:
        return *_CROWDED_TEAM, 1
    if cluster > 2 and load * cluster == 1:  # Large clusters leave some multiprocessors over, so not all would fit.
        return 512, 4, cluster // 2
    if share == 8192 and (cluster == 16 or load > 2):
        return 256, 4, cluster
    return 512, 2 if share == 8192 else 4, cluster


def _fused_team(device: Device, rows: int, keys: int) -> tuple[int, int, int]:
    """Enough blocks to stream the rows at full rate, in clusters that all find room at once."""
    load = _rows_per_multiprocessor(device, rows)
    if load <= 1 / 32 and device.widest_cluster > 1:
        return 512, 1, device.widest_cluster
    if load <= 1 / 4:
        return 256, 1, 8
    if load <= 1 / 2:
        return 512, 2, 2
    return (1024, 1, 1) if load <= 2 and keys == 8192 else _team(device, rows, max(keys, 4096), cached=False)


def choose(device: Device, rows: int, longest: int, k: int, *, given_group: int = 0) -> Config:
    """`given_group` is the size of the groups whose maxima the previous kernel can supply, if any."""
    longest, cached = bucket(longest), bool(given_group)
    whole = Config(*_team(device, rows, longest, cached), longest, k)
    # A second selection costs less than a second chunk; reducing the row first costs about as much.
    if longest <= whole.resident * (whole.cluster if given_group or whole.cluster > 1 else 2):
        return whole
    # Two selections of about equal size: the maxima, and the best k groups' contents.
    group = given_group or min(max(bucket(int((longest / k) ** 0.5)), 8), 64)
    if longest <= 2 * group * k:
        return whole
    keys = max(longest // group, bucket(group * k))
    team = _fused_team(device, rows, keys)
    # One block cannot stream a very long part fast enough; a kernel of its own spreads that over the whole GPU.
    fused = not given_group and longest <= min(team[2] * 2**18, 2**20) and team[2] <= device.widest_cluster
    fused = fused and device.resident_blocks(longest // (group * team[2]) + _OTHER_WORDS) > 0
    return Config(*(team if fused else _team(device, rows, keys, cached)), longest, k, group, fused)


def choose_whole(device: Device, rows: int, longest: int, k: int) -> Config:
    """For rows that are ranked without maxima however long they are."""
    return Config(*_team(device, rows, bucket(longest), cached=True), bucket(longest), k)
