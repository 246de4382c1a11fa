"""How many threads and blocks rank a row, and when the row is first reduced to group maxima."""

import dataclasses

from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import bucket


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int
    octets: int
    """Octets that a thread keeps in registers: 1, 2 or 4. What does not fit is read again in every pass."""
    cluster: int
    """Blocks that share a long row."""
    longest: int
    """An upper bound on a row's length, skew included."""
    group: int = 0
    """Positions per group maximum; 0 if there are none."""
    direct: int = 0
    """Rows up to this length are ranked without their maxima."""

    @property
    def resident(self) -> int:
        """Keys in one block's registers. Up to this many, the first block of a cluster works alone."""
        return self.threads * self.octets * 8


def _team(device: Device, rows: int, keys: int) -> tuple[int, int, int]:
    """The threads, octets and cluster size for rows of `keys`, as measured on an H100."""
    widest = 16 if device.multiprocessors >= 128 else 8  # Smaller chips may have no group of 16 multiprocessors.
    cluster = max(min(bucket(device.multiprocessors + 1) // 2 // bucket(rows), keys // 2048, widest), 1)
    cluster = cluster if keys > 4096 else 1
    shapes = {1024: (128, 1), 2048: (256, 1), 4096: (256, 2), 8192: (256, 4) if cluster == 16 else (512, 2)}
    return *shapes.get(max(keys // cluster, 1024), (512, 4)), cluster


def choose(device: Device, rows: int, longest: int, k: int, *, given_group: int = 0) -> Config:
    """`given_group` is the size of the groups whose maxima come at no cost, if any."""
    longest = bucket(longest)
    whole = Config(*_team(device, rows, longest), longest)
    # A second selection costs less than a second chunk; a second kernel costs about as much.
    if longest <= whole.resident * (whole.cluster if given_group or whole.cluster > 1 else 2):
        return whole
    # Two selections of about equal size: the maxima, and the best k groups' contents.
    group = given_group or min(max(bucket(int((longest / k) ** 0.5)), 8), 64)
    if longest <= 2 * group * k:
        return whole
    config = Config(*_team(device, rows, max(longest // group, bucket(group * k))), longest, group)
    return dataclasses.replace(config, direct=max(config.resident * config.cluster, group * k))
