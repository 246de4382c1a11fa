"""What the tables mean."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.records import PageTable, SlotList, Span, Table


def capacity(table: Table[jax.Array]) -> int:
    if isinstance(table, Span):
        return int(table.capacity)
    if isinstance(table, SlotList):
        return int(table.capacity or max(len(table.slots), 1))
    if isinstance(table, PageTable):
        return int(table.pages.shape[1] * table.page_size)
    return int(-(-table.slots.shape[1] // table.ratio))


def slots_of(table: Table[jax.Array], positions: jax.Array) -> jax.Array:
    """The slots of positions `[rows, n]` within the capacity; -1 for a negative position or an unusable entry."""
    if isinstance(table, Span):
        starts = jnp.asarray(table.starts)[:, None]
        usable = (positions >= 0) & (starts >= 0) & (starts < 2**31 - 1 - 2**21)  # So that every sum fits an int32.
        return jnp.where(usable, starts + positions, -1).astype(jnp.int32)
    if isinstance(table, SlotList):
        starts = jnp.asarray(table.starts)[:, None]
        usable = (positions >= 0) & (starts >= 0) & (positions < len(table.slots) - starts)
        slots = jnp.append(table.slots, -1)[jnp.where(usable, starts + positions, -1)]
        return jnp.where((slots >= 0) & (slots < 2**31 - 1), slots, -1).astype(jnp.int32)
    entries = jnp.asarray(table.pages if isinstance(table, PageTable) else table.slots)
    lines = (jnp.arange(positions.shape[0]) if table.requests is None else jnp.asarray(table.requests))[:, None]
    usable = (positions >= 0) & (lines >= 0) & (lines < len(entries))
    if isinstance(table, PageTable):
        page = entries[lines, positions // table.page_size]
        usable &= (page >= 0) & (page <= 2**31 // table.page_size - 1)
        slots = page * table.page_size + positions % table.page_size
    else:
        token = entries[lines, positions * table.ratio]
        usable &= token < 2**31 - 1
        slots = token // table.ratio
    return jnp.where(usable & (slots >= 0), slots, -1).astype(jnp.int32)


def of_rows(table: Table[jax.Array], rows: jax.Array) -> Table[jax.Array]:
    if isinstance(table, SlotList | Span):
        return dataclasses.replace(table, starts=jnp.asarray(table.starts)[rows])
    return dataclasses.replace(table, requests=rows if table.requests is None else jnp.asarray(table.requests)[rows])


def visible_keys(table: Table[jax.Array], lengths: jax.Array | None, positions: jax.Array | None) -> jax.Array:
    if lengths is None:
        assert positions is not None
        lengths = (jnp.clip(positions, -1, 2**31 - 2) + 1) // table.ratio
    return jnp.clip(lengths, 0, capacity(table)).astype(jnp.int32)


def map_rows(row: Callable[[Any], Any], arrays: tuple[jax.Array, ...], keys_each: int) -> Any:
    """A few rows at a time, so that the keys that they gather stay within about a gibibyte."""
    rows = arrays[0].shape[0]
    at_once = None if jax.export.is_symbolic_dim(rows) else max(min(2**21 // keys_each, rows), 1)
    return jax.lax.map(row, arrays, batch_size=at_once)
