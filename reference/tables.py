"""What page and token tables mean."""

import jax
import jax.numpy as jnp

from pallas_kernels.records import PageTable, Table


def capacity(table: Table) -> int:
    if isinstance(table, PageTable):
        return int(table.pages.shape[1] * table.page_size)
    return int(-(-table.slots.shape[1] // table.ratio))


def slots_of(table: Table, positions: jax.Array) -> jax.Array:
    """The slots of positions `[rows, n]` within the capacity; -1 for a negative position or an unusable entry."""
    entries = jnp.asarray(table.pages if isinstance(table, PageTable) else table.slots)
    lines = (jnp.arange(len(positions)) if table.requests is None else jnp.asarray(table.requests))[:, None]
    usable = (positions >= 0) & (lines >= 0) & (lines < len(entries))
    if isinstance(table, PageTable):
        page = entries[lines, positions // table.page_size]
        usable &= (page >= 0) & (page <= 2**31 // table.page_size - 1)
        slots = page * table.page_size + positions % table.page_size
    else:
        slots = entries[lines, positions * table.ratio] // table.ratio
    return jnp.where(usable & (slots >= 0), slots, -1)


def visible_keys(table: Table, lengths: jax.Array | None, positions: jax.Array | None) -> jax.Array:
    if lengths is None:
        assert positions is not None
        lengths = (jnp.clip(positions, -1, 2**31 - 2) + 1) // table.ratio
    return jnp.clip(lengths, 0, capacity(table)).astype(jnp.int32)
