"""The facts about a GPU that shape a launch or choose an instruction."""

import contextvars
import dataclasses

_RESERVED_BYTES = 1024
"""Of shared memory, by the driver for each block."""


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int = 227 * 1024
    """The most that a block may have."""

    @property
    def architecture(self) -> str:
        return "sm{}{}".format(*self.capability)

    @property
    def obstacle(self) -> str | None:
        """Why the kernels cannot run here, or None if they can."""
        if self.capability[0] in (8, 9, 10, 12):
            return None
        return f"the kernels need sm8x, sm90, sm10x or sm12x, and {self.name} is {self.architecture}"

    @property
    def widest_cluster(self) -> int:
        """Beyond 8 is not portable, and smaller chips may have no group of 16 multiprocessors."""
        if self.capability < (9, 0):
            return 1
        return 16 if self.capability[0] in (9, 10) and self.multiprocessors >= 128 else 8

    def resident_blocks(self, shared_words: int) -> int:
        """How many blocks of this much shared memory fit a multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // (-(-shared_words // 256) * 1024 + _RESERVED_BYTES)

    def words_to_admit_only(self, blocks: int) -> int:
        """The least shared memory, in whole KiB, at which no more than this many blocks fit a multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // (blocks + 1) // 1024 * 256


A100 = Device("NVIDIA A100", (8, 0), 108, 163 * 1024)
H100 = Device("NVIDIA H100", (9, 0), 132)
B200 = Device("NVIDIA B200", (10, 0), 148)
RTX_PRO_6000 = Device("NVIDIA RTX PRO 6000", (12, 0), 188, 99 * 1024)
EXAMPLES = {device.architecture: device for device in (A100, H100, B200, RTX_PRO_6000)}

traced_for: contextvars.ContextVar[tuple[int, int]] = contextvars.ContextVar("traced_for")
"""The capability whose instructions the kernel now being traced may use."""
