"""Shared memory for the interpreter. Lockstep would hide a missing barrier, so each word records who touched it."""

import itertools
from typing import Any

import numpy as np

_SEVERAL = -1


class KernelFault(RuntimeError):
    """The kernel did something that faults, hangs or races on a GPU."""


def junk(shape: Any) -> np.ndarray:
    """Stands for undefined words."""
    return np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)


def _by_another(log: np.ndarray, at: np.ndarray, stamp: np.ndarray, member: np.ndarray) -> np.ndarray:
    """Which of the words another member has touched since the last barrier."""
    when, who = log
    recent = when.take(at) == stamp
    return recent & (who.take(at) != member) if recent.any() else recent


class _Scope:
    """Orders the members (threads, warps or blocks) of each group (warp, block or cluster) at its barriers."""

    def __init__(self, threads: int, member: int, group: int, words: int) -> None:
        self.member, self.group = member, group
        self.stamps = np.arange(1, threads // group + 1, dtype=np.int32)  # Unique to a group and an interval.
        self.reads, self.writes, self.updates = np.zeros((3, 2, words), np.int32)

    def sync(self, threads: np.ndarray) -> None:
        self.stamps += threads[:: self.group] * np.int32(len(self.stamps))

    def access(self, log: np.ndarray, conflicts: list[np.ndarray], thread: np.ndarray, at: np.ndarray) -> bool:
        """Notes accesses in `log`, and says whether another member's unordered one is in any of `conflicts`."""
        stamp, member = self.stamps.take(thread // self.group), (thread // self.member).astype(np.int32)
        when, who = log
        shared = _by_another(log, at, stamp, member)
        when[at], who[at] = stamp, member
        who[at[shared | (who.take(at) != member)]] = _SEVERAL
        return any(_by_another(other, at, stamp, member).any() for other in conflicts)


class SharedMemory:
    def __init__(self, blocks: int, threads: int, cluster: int, words: int) -> None:
        self.threads, self.cluster, self.words = threads, cluster, words
        self.data = junk(blocks * words)
        sizes = [1, 32, threads] + [threads * cluster] * (cluster > 1)
        self.scopes = [_Scope(blocks * threads, *pair, blocks * words) for pair in itertools.pairwise(sizes)]

    def sync(self, active: np.ndarray, threads: int) -> None:
        for scope in self.scopes:
            if scope.group <= threads:
                scope.sync(active)

    def _locate(self, active: np.ndarray, address: np.ndarray, rank: np.ndarray | None = None) -> tuple[Any, Any]:
        thread = np.flatnonzero(active)
        block, address = thread // self.threads, address[thread]
        if rank is not None:
            if ((rank[thread] < 0) | (rank[thread] >= self.cluster)).any():
                raise KernelFault("a rank outside the cluster")
            block += rank[thread] - block % self.cluster
        if ((address < 0) | (address >= 4 * self.words) | (address % 4 != 0)).any():
            raise KernelFault("a shared-memory address is out of bounds or misaligned")
        return thread, block * self.words + address // 4

    def read(self, active: np.ndarray, address: np.ndarray, rank: np.ndarray | None = None) -> np.ndarray:
        thread, at = self._locate(active, address, rank)
        if any(s.access(s.reads, [s.writes, s.updates], thread, at) for s in self.scopes):
            raise KernelFault("race: shared memory is read with no barrier after another thread's write")
        result = np.zeros(len(active), np.int32)
        result[thread] = self.data[at]
        return result

    def write(self, active: np.ndarray, address: np.ndarray, word: np.ndarray, atomic: np.ufunc | None = None) -> None:
        thread, at = self._locate(active, address)
        for s in self.scopes:
            log, conflicts = (s.updates, [s.reads, s.writes]) if atomic else (s.writes, [s.reads, s.writes, s.updates])
            if s.access(log, conflicts, thread, at):
                raise KernelFault("race: shared memory is written with no barrier after another thread's access")
        if atomic:
            atomic.at(self.data, at, word[thread])
        else:
            self.data[at] = word[thread]

    def exchange(self, active: np.ndarray, address: np.ndarray, word: np.ndarray) -> np.ndarray:
        self.write(active, address, np.zeros_like(word), np.add)
        result = np.full(len(active), -1, np.int32)
        for thread, at in zip(*self._locate(active, address), strict=True):
            result[thread], self.data[at] = self.data[at], word[thread]
        return result

    def check_exit(self) -> None:
        if self.cluster > 1:
            scope, owner = self.scopes[-1], np.arange(len(self.data)) // self.words
            when, who = scope.reads
            if ((when == scope.stamps[owner // self.cluster]) & (who != owner)).any():
                raise KernelFault("race: a block may exit while another reads its shared memory")
