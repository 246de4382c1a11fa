"""The cache: its checks on the host, and how a kernel finds a slot in it."""

import dataclasses

from pallas_kernels import checks, scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.scoring.context import BLOCK
from pallas_kernels.scoring.format import KeyFormat, slot_bytes

_MOST_SLOTS = 2**30


def check(cache: object, layer: object, key_format: KeyFormat) -> Buffer:
    """Returns the cache as `[(layers,) pages, bytes]`, which an engine's `[pages, P, 1, bytes]` view stands for."""
    each = slot_bytes(key_format)
    if isinstance(cache, Buffer) and cache.ndim >= 4 and cache.shape[-2:] == (1, each):
        if (cache.strides[-3], cache.strides[-1]) != (each, 1):
            raise ValueError(f"cache must be contiguous within a page, got strides {cache.strides}")
        shape = (*cache.shape[:-3], cache.shape[-3] * each)
        cache = dataclasses.replace(cache, shape=shape, strides=(*cache.strides[:-3], 1))
    cache = scalars.check_pool("cache", cache, layer, ["uint8"], "pages", f"{each} * page size")
    pages, (size, rest) = cache.shape[-2], divmod(cache.shape[-1], each)
    if rest or not size or size % BLOCK:
        raise ValueError(
            f"cache must have pages of {each} * P bytes, with P a multiple of {BLOCK}, got {cache.shape[-1]} bytes"
        )
    if not 0 < pages * size <= _MOST_SLOTS:
        raise ValueError(f"cache must hold from 1 to {_MOST_SLOTS} slots, got {pages * size}")
    return cache


@dataclasses.dataclass(frozen=True)
class Pool:
    """The layer of the cache that a kernel uses."""

    pages: Global
    page_size: int
    slots: Value
    format: KeyFormat

    @property
    def scales_offset(self) -> int:
        """Within a page."""
        return self.page_size * self.format.payload_bytes

    def locate(self, slot: Value) -> tuple[Pointer, Value]:
        """A slot's page, and its place in it."""
        page = lanes.divide(slot, size := self.page_size)
        return self.pages.at(page), slot & (size - 1) if size.bit_count() == 1 else slot - page * size


@pytree
class Cache[A: Global]:
    """The form in which a kernel takes the cache."""

    pages: A
    page_size: int = static()
    format: KeyFormat = static()

    def pool(self, layer: scalars.Scalar | None) -> Pool:
        pages, count = scalars.layer_of(self.pages, layer)
        return Pool(pages, self.page_size, count * self.page_size, self.format)


def operand(cache: Buffer, layer: object, key_format: KeyFormat) -> Cache[Buffer]:
    """Also checks what the kernels need beyond `check`."""
    checks.aligned("cache", pages := check(cache, layer, key_format))
    return Cache(pages, int(pages.shape[-1] // slot_bytes(key_format)), key_format)
