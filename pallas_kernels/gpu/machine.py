"""The state that twins act on: some CTAs in lockstep, with every memory access checked."""

import ctypes
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from pallas_kernels.gpu.races import KernelFault, SharedMemory, junk


@dataclasses.dataclass(frozen=True)
class Region:
    """Host memory that stands for one operand."""

    address: int
    size: int
    writable: bool


class Machine:
    def __init__(self, ctas: range, threads: int, cluster: int, shared_words: int, regions: Sequence[Region]) -> None:
        self.threads, self.cluster, self.regions = threads, cluster, regions
        self.thread_index = np.tile(np.arange(threads, dtype=np.int32), len(ctas))
        self.cta_index = np.array(ctas, np.int32).repeat(threads)
        self.active = np.ones(len(ctas) * threads, bool)
        self.shared = SharedMemory(len(ctas), threads, cluster, shared_words)
        self.junk = junk(len(self.active))
        self._sets = np.zeros(len(self.active), np.int32)
        self._copies: list[tuple[np.ndarray, np.ndarray, np.ndarray, Sequence[np.ndarray]]] = []

    def require_together(self, threads: int) -> None:
        """Checks that each run of `threads` is all active or all idle."""
        runs = self.active.reshape(-1, threads)
        if (runs != runs[:, :1]).any():
            raise KernelFault(f"only some of {threads} threads reached an operation that needs them all")

    def by_warp(self, x: np.ndarray) -> np.ndarray:
        self.require_together(32)
        return x.reshape(-1, 32)

    def sync(self, threads: int) -> None:
        self.require_together(threads)
        self.shared.sync(self.active, threads)

    def sync_warp(self) -> None:
        self.sync(32)

    def sync_cta(self) -> None:
        self.sync(self.threads)

    def sync_cluster(self) -> None:
        self.sync(self.threads * self.cluster)

    def start_copy(self, address: np.ndarray, words: Sequence[np.ndarray], where: np.ndarray) -> None:
        """The destination holds junk from now until the copy is awaited."""
        self.shared.write(self.active & where, address, [self.junk] * len(words))
        self._copies.append((self.active & where, self._sets.copy(), address, words))

    def commit_copies(self) -> None:
        self._sets += self.active

    def await_copies(self, pending: int) -> None:
        for threads, its_set, address, words in self._copies:
            done = threads & self.active & (its_set < self._sets - pending)
            if done.any():
                self.shared.write(done, address, words)
            threads &= ~done
        self._copies = [copy for copy in self._copies if copy[0].any()]

    def _resolve(
        self, address: np.ndarray, size: int, where: np.ndarray, writes: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Sorts accesses by region: the threads, the region's memory, and each thread's indices into it."""
        pending = np.flatnonzero(self.active & where)
        if (address[pending] % size).any():
            raise KernelFault(f"a misaligned access of {size} bytes")
        item = min(size, 4)
        for region in self.regions:
            if not len(pending):
                return
            first, last = region.address, region.address + region.size
            if size == 16 and not writes:  # An aligned vector that holds one valid byte cannot fault.
                first, last = first & -16, last + 15 & -16
            inside = (address[pending] >= first) & (address[pending] + size <= last)
            if inside.any() and (region.writable or not writes):
                first &= -item
                raw = (ctypes.c_char * ((last - first) // item * item)).from_address(first)
                threads, pending = pending[inside], pending[~inside]
                yield threads, np.frombuffer(raw, f"u{item}"), (address[threads] - first) // item
        if len(pending):
            raise KernelFault(f"a {'store outside the outputs' if writes else 'load outside the operands'}")

    def load(self, address: np.ndarray, size: int, where: np.ndarray) -> list[np.ndarray]:
        words = [self.junk.copy() for _ in range(max(size // 4, 1))]
        for threads, memory, at in self._resolve(address, size, where, writes=False):
            for i, word in enumerate(words):
                word[threads] = memory[at + i]
        return words

    def store(self, address: np.ndarray, size: int, where: np.ndarray, words: Sequence[np.ndarray]) -> None:
        for threads, memory, at in self._resolve(address, size, where, writes=True):
            for i, word in enumerate(words):
                memory[at + i] = word[threads].view(np.uint32)
