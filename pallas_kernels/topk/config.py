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
    alone: int
    """Up to this many keys, the first block of a cluster works alone."""
    longest: int
    """An upper bound on a row's length, skew included."""
    group: int = 0
    """Positions per group maximum; 0 if there are none."""
    direct: int = 0
    """Rows up to this length are ranked without their maxima."""

    @property
    def resident(self) -> int:
        """Keys in one block's registers."""
        return self.threads * self.octets * 8


def choose(device: Device, rows: int, longest: int, k: int, *, given_group: int = 0) -> Config:
    """`given_group` is the size of the groups whose maxima come at no cost, if any."""
    longest = bucket(longest)
    threads, octets = (128, 1) if longest <= 1024 else (256, 2) if longest <= 4096 else (512, 4)
    alone = 16384 if given_group else 8192
    cluster = max(min(bucket(device.multiprocessors + 1) // 2 // bucket(rows), longest // alone, 8), 1)
    config = Config(threads, octets, cluster, alone, longest)
    if given_group:
        direct = max(config.resident, 2 * given_group * k)
        return dataclasses.replace(config, group=given_group, direct=direct) if longest > direct else config
    direct = 2 * config.resident * cluster
    if longest <= direct:
        return config
    # Two selections of about equal size: the maxima, and the best k groups' contents.
    group = min(max(bucket(int((longest / k) ** 0.5)), 8), 64)
    return dataclasses.replace(config, group=group, direct=max(direct, group * k))
