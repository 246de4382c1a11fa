"""A layer's heads. Consecutive value heads, a "group", share one head of q and k. A plain "head" is a value head.

channels    | q: 128 x keys | k: 128 x keys | v: 128 x values |
"""

import dataclasses

from pallas_kernels.delta.config import DIM
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.ptx import Value

Q_VECTOR, K_VECTOR, V_VECTOR = VECTORS = range(3)


@dataclasses.dataclass(frozen=True)
class Heads:
    keys: int
    values: int

    @classmethod
    def of(cls, name: str, channels: int, values: int) -> "Heads":
        keys, rest = divmod(channels - values * DIM, 2 * DIM)
        if rest or keys < 1 or values < 1 or values % keys:
            raise ValueError(
                f"{name} must have (2 * key heads + value heads) * {DIM} channels, with the {values} value heads a "
                f"multiple of the key heads, got {channels}"
            )
        return cls(keys, values)

    @property
    def group(self) -> int:
        return self.values // self.keys

    @property
    def channels(self) -> int:
        return (2 * self.keys + self.values) * DIM

    def key_of(self, head: Value) -> Value:
        return lanes.divide(head, self.group)

    def first_channel(self, vector: Value, head: Value) -> Value:
        mine = head if self.group == 1 else lanes.pick(vector == V_VECTOR, head, self.key_of(head))
        return (vector * self.keys + mine) * DIM

    def owns(self, vector: Value, head: Value) -> Value:
        """A group's first head records what they share."""
        return self.group == 1 or (vector == V_VECTOR) | (head == self.key_of(head) * self.group)
