"""Shared memory for the interpreter. Lockstep would hide a missing barrier, so each word records who touched it."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

_SEVERAL = -1
_TEAM = 256
"""A barrier of part of a CTA orders its warps only if that part is a half of this size."""


class KernelFault(RuntimeError):
    """The kernel did something that faults, hangs or races on a GPU."""


@functools.lru_cache(maxsize=32)
def _random_words(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-(2**31), 2**31, count, np.int32)


def junk(count: int) -> np.ndarray:
    """Stands for undefined words."""
    return _random_words(1 << (count - 1).bit_length())[:count].copy()


class _Log:
    """For one kind of access and each word: in which interval between barriers it last came, and from whom."""

    def __init__(self, words: int) -> None:
        self.when, self.who = np.zeros((2, words), np.int32)
        self.latest = 0

    def by_another(self, at: np.ndarray, stamp: np.ndarray, member: np.ndarray) -> np.ndarray | None:
        """Which of the words another member has touched since the last barrier; None if there is none."""
        if self.latest < stamp.min() or not (recent := self.when.take(at) == stamp).any():
            return None
        return found if (found := recent & (self.who.take(at) != member)).any() else None

    def note(self, at: np.ndarray, stamp: np.ndarray, member: np.ndarray) -> None:
        earlier = self.by_another(at, stamp, member)
        self.when[at], self.who[at], self.latest = stamp, member, max(self.latest, stamp.max())
        at_once = self.who.take(at) != member
        self.who[at[at_once if earlier is None else at_once | earlier]] = _SEVERAL


class _Scope:
    """Orders the members (threads, warps or CTAs) of each party (warp, CTA or cluster) at its barriers."""

    def __init__(self, threads: int, member: int, party: int, words: int) -> None:
        self.party = party
        self._parties, self._members = (np.arange(threads, dtype=np.int32) // size for size in (party, member))
        self.stamps = np.arange(1, threads // party + 1, dtype=np.int32)  # Unique to a party and an interval.
        self.logs = {kind: _Log(words) for kind in ("read", "write", "update")}

    def sync(self, threads: np.ndarray) -> None:
        self.stamps += threads[:: self.party] * np.int32(len(self.stamps))

    def access(self, kind: str, thread: np.ndarray, at: np.ndarray) -> bool:
        """Notes accesses, and says whether one races: two reads commute, and so do two atomic updates."""
        stamp, member = self.stamps.take(self._parties.take(thread)), self._members.take(thread)
        self.logs[kind].note(at, stamp, member)
        conflicts = [log for other, log in self.logs.items() if other != kind or kind == "write"]
        return any(log.by_another(at, stamp, member) is not None for log in conflicts)


class SharedMemory:
    def __init__(self, ctas: int, threads: int, cluster: int, words: int) -> None:
        self.threads, self.cluster, self.words = threads, cluster, words
        self.data = junk(ctas * words)
        sizes = [1, 32, *[_TEAM] * (threads == 2 * _TEAM), threads] + [threads * cluster] * (cluster > 1)
        self.scopes = [_Scope(ctas * threads, *pair, ctas * words) for pair in itertools.pairwise(sizes)]

    def sync(self, active: np.ndarray, threads: int) -> None:
        for scope in self.scopes:
            if scope.party <= threads:
                scope.sync(active)

    def _locate(
        self, active: np.ndarray, address: np.ndarray, count: int, member: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The threads that take part, and the places `[count, threads]` in `data` of their words."""
        thread = np.flatnonzero(active)
        cta, address = thread // self.threads, address[thread]
        if member is not None:
            if ((member[thread] < 0) | (member[thread] >= self.cluster)).any():
                raise KernelFault("a member outside the cluster")
            cta += member[thread] - cta % self.cluster
        if ((address < 0) | (address > 4 * (self.words - count)) | (address & 3 != 0)).any():
            raise KernelFault("a shared-memory address is out of bounds or misaligned")
        return thread, cta * self.words + (address >> 2) + np.arange(count)[:, None]

    def _races(self, kind: str, thread: np.ndarray, at: np.ndarray) -> bool:
        return bool(len(thread)) and any(scope.access(kind, thread, at) for scope in self.scopes)

    def read(
        self, active: np.ndarray, address: np.ndarray, count: int = 1, member: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """`count` consecutive words for each thread."""
        thread, at = self._locate(active, address, count, member)
        if self._races("read", thread, at):
            raise KernelFault("race: shared memory is read with no barrier after another thread's write")
        if len(thread) == len(active):
            return list(self.data.take(at))
        result = np.zeros((count, len(active)), np.int32)
        result[:, thread] = self.data.take(at)
        return list(result)

    def write(
        self, active: np.ndarray, address: np.ndarray, words: Sequence[np.ndarray], atomic: np.ufunc | None = None
    ) -> None:
        thread, at = self._locate(active, address, len(words))
        if self._races("update" if atomic else "write", thread, at):
            raise KernelFault("race: shared memory is written with no barrier after another thread's access")
        for places, word in zip(at, words, strict=True):
            if atomic:
                atomic.at(self.data, places, word[thread])
            else:
                self.data[places] = word[thread]

    def exchange(self, active: np.ndarray, address: np.ndarray, word: np.ndarray) -> np.ndarray:
        self.write(active, address, [np.zeros_like(word)], np.add)
        result, (threads, places) = np.full(len(active), -1, np.int32), self._locate(active, address, 1)
        for thread, at in zip(threads, places[0], strict=True):
            result[thread], self.data[at] = self.data[at], word[thread]
        return result

    def check_exit(self) -> None:
        if self.cluster > 1:
            scope, owner = self.scopes[-1], np.arange(len(self.data)) // self.words
            reads = scope.logs["read"]
            if ((reads.when == scope.stamps[owner // self.cluster]) & (reads.who != owner)).any():
                raise KernelFault("race: a CTA may exit while another reads its shared memory")
