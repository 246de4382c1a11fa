"""The facts about a GPU that shape a launch or choose an instruction."""

import contextvars
import dataclasses
from collections.abc import Mapping

_RESERVED_BYTES = 1024
"""Of shared memory, by the driver for each CTA."""

_LEAST_ASSEMBLER = {
    **dict.fromkeys([(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 1), (12, 0)], 87),
    **{(10, 3): 88, (12, 1): 88, (8, 8): 90, (10, 7): 94},
}
"""The PTX version that each known chip's kernels need. With less, or on another chip, LLVM may end the process."""
_FIRST_OF_CUDA_13 = 90


def cuda_release(assembler: int) -> str:
    """The CUDA release whose `ptxas` first had a PTX version."""
    if assembler >= _FIRST_OF_CUDA_13:
        return f"13.{assembler - _FIRST_OF_CUDA_13}"
    return {88: "12.9", 87: "12.8"}.get(assembler, "12.7 or older")


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int = 227 * 1024
    """The most that a CTA may have."""
    cluster_limit: int = 16
    """The driver's. A slice of a GPU may have a lower one than its size suggests."""
    assembler: int | None = None
    """The newest PTX version of the `ptxas` that JAX finds, as 90 for 9.0; 0 if it finds none. None if not asked."""
    driver: int | None = None
    """The CUDA version, as 13000 for 13.0."""

    @property
    def architecture(self) -> str:
        return "sm{}{}".format(*self.capability)

    @property
    def is_measured(self) -> bool:
        return self.capability == (9, 0)

    @property
    def obstacle(self) -> str | None:
        """Why the kernels cannot run here, or None if they can."""
        if (least := _LEAST_ASSEMBLER.get(self.capability)) is None:
            known = ", ".join(f"sm{major}{minor}" for major, minor in sorted(_LEAST_ASSEMBLER))
            return f"the kernels need one of {known}, and {self.name} is {self.architecture}"
        if self.assembler is None:
            return None
        if self.assembler < least:
            found = f"that of CUDA {cuda_release(self.assembler)}" if self.assembler else "none that works"
            return (
                f"{self.architecture} needs the ptxas of CUDA {cuda_release(least)} or later, and JAX finds {found} "
                "(install the cuda13 extra, and put its nvidia/cu13/bin folder first on PATH)"
            )
        if self.assembler >= _FIRST_OF_CUDA_13 and self.driver and self.driver < 13000:
            return (
                "JAX finds the ptxas of CUDA 13, whose code this driver cannot load "
                "(update the driver to 580, or put the ptxas of CUDA 12.9 first on PATH)"
            )
        return None

    @property
    def widest_cluster(self) -> int:
        """A power of two. Beyond 8 is not portable, and smaller chips gain nothing by it."""
        if self.capability < (9, 0):
            return 1
        wanted = 16 if self.capability[0] in (9, 10) and self.multiprocessors >= 128 else 8
        return min(wanted, 1 << self.cluster_limit.bit_length() - 1)

    def holds(self, shared_words: Mapping[str, int]) -> bool:
        """Whether one CTA may have these arrays. Pallas reckons each in whole KiB."""
        return sum(-(-words // 256) * 1024 for words in shared_words.values()) <= self.shared_bytes

    def resident_ctas(self, shared_words: int) -> int:
        """How many CTAs of this much shared memory fit a multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // (-(-shared_words // 256) * 1024 + _RESERVED_BYTES)

    def words_to_admit_only(self, ctas: int) -> int:
        """The least shared memory, in whole KiB, at which no more than this many CTAs fit a multiprocessor."""
        return (self.shared_bytes + _RESERVED_BYTES) // (ctas + 1) // 1024 * 256


A100 = Device("NVIDIA A100", (8, 0), 108, 163 * 1024)
L40S = Device("NVIDIA L40S", (8, 9), 142, 99 * 1024)
H100 = Device("NVIDIA H100", (9, 0), 132)
B200 = Device("NVIDIA B200", (10, 0), 148)
RTX_PRO_6000 = Device("NVIDIA RTX PRO 6000", (12, 0), 188, 99 * 1024)
EXAMPLES = {device.architecture: device for device in (A100, L40S, H100, B200, RTX_PRO_6000)}

traced_for: contextvars.ContextVar[tuple[int, int]] = contextvars.ContextVar("traced_for")
"""The capability whose instructions the kernel now being traced may use."""
