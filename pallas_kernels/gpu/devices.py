"""The facts about a GPU that shape a launch."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int = 227 * 1024

    @property
    def obstacle(self) -> str | None:
        """Why the kernels cannot run here, or None if they can."""
        if self.capability == (9, 0):
            return None
        return "the kernels need a Hopper GPU (sm90), and {} is sm{}{}".format(self.name, *self.capability)


H100 = Device("NVIDIA H100", (9, 0), 132)
