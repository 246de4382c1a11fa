"""The cache: its checks on the host, and how a kernel finds a slot in it."""

import dataclasses

from pallas_kernels import checks, scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.records import Fp8Cache, KeyCache, Keys
from pallas_kernels.scoring.context import BLOCK
from pallas_kernels.scoring.format import KeyFormat, slot_bytes
from pallas_kernels.scoring.vectors import HEAD_DIM

KEY_DTYPES = "bfloat16", "float8_e4m3fn"
_MOST_SLOTS = 2**30


def _check_pages(name: str, pages: object, layer: object, each: int) -> Buffer:
    """Returns them as `[(layers,) pages, bytes]`, which an engine's `[pages, P, 1, bytes]` view stands for."""
    if isinstance(pages, Buffer) and pages.ndim >= 4 and pages.shape[-2:] == (1, each):
        if (pages.strides[-3], pages.strides[-1]) != (each, 1):
            raise ValueError(f"{name} must be contiguous within a page, got strides {pages.strides}")
        shape = (*pages.shape[:-3], pages.shape[-3] * each)
        pages = dataclasses.replace(pages, shape=shape, strides=(*pages.strides[:-3], 1))
    pages = scalars.check_pool(name, pages, layer, ["uint8"], "pages", f"{each} * page size")
    size, rest = divmod(pages.shape[-1], each)
    if rest or not size or size % BLOCK:
        raise ValueError(
            f"{name} must have pages of {each} * P bytes, with P a multiple of {BLOCK}, got {pages.shape[-1]} bytes"
        )
    _check_slots(name, pages.shape[-2] * size)
    return pages


def _check_slots(name: str, slots: int) -> None:
    if not 0 < slots <= _MOST_SLOTS:
        raise ValueError(f"{name} must hold from 1 to {_MOST_SLOTS} slots, got {slots}")


def check(cache: KeyCache[Buffer], layer: object, key_format: KeyFormat) -> dict[str, Buffer]:
    """Returns its arrays by name."""
    if not isinstance(cache, Keys):
        name, pages = ("cache.pages", cache.pages) if isinstance(cache, Fp8Cache) else ("cache", cache)
        return {name: _check_pages(name, pages, layer, slot_bytes(key_format))}
    values = scalars.check_pool("cache.values", cache.values, layer, KEY_DTYPES, "slots", HEAD_DIM)
    _check_slots("cache.values", values.shape[-2])
    checks.optional("cache.scales", cache.scales, ["float32"], *values.shape[:-1])
    return {"cache.values": values} | ({"cache.scales": cache.scales} if cache.scales else {})


@dataclasses.dataclass(frozen=True)
class Pool:
    """The layer of the cache that a kernel uses."""

    pages: Global
    scales: Global | None
    page_size: int
    slots: Value
    format: KeyFormat

    @property
    def is_paged(self) -> bool:
        return self.page_size > 1

    @property
    def has_scales(self) -> bool:
        return self.is_paged or self.scales is not None

    @property
    def scales_offset(self) -> int:
        """From `scales_base`."""
        return self.page_size * self.format.payload_bytes if self.is_paged else 0

    def locate(self, slot: Value) -> tuple[Pointer, Value]:
        """A slot's page, and its place in it."""
        page = lanes.divide(slot, size := self.page_size)
        return self.pages.at(page), slot & (size - 1) if size.bit_count() == 1 else slot - page * size

    def scales_base(self, slot: Value, page: Pointer) -> Pointer:
        return page if self.scales is None else self.scales.at(slot)


@pytree
class Cache[A: Global]:
    """The form in which a kernel takes the cache. In that of `Keys`, each key is a page, and the scales lie apart."""

    pages: A
    scales: A | None
    page_size: int = static()
    format: KeyFormat = static()

    def pool(self, layer: scalars.Scalar | None) -> Pool:
        pages, count = scalars.layer_of(self.pages, layer)
        scales = self.scales and scalars.layer_of(self.scales, layer)[0]
        return Pool(pages, scales, self.page_size, count * self.page_size, self.format)


def operand(cache: KeyCache[Buffer], layer: object, key_format: KeyFormat) -> Cache[Buffer]:
    """Also checks what the kernels need beyond `check`."""
    name, pages = next(iter(check(cache, layer, key_format).items()))
    checks.aligned(name, pages)
    if isinstance(cache, Keys):
        return Cache(pages, cache.scales, 1, key_format)
    return Cache(pages, None, int(pages.shape[-1] // slot_bytes(key_format)), key_format)
