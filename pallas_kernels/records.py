"""The records that the public functions take and return. They hold JAX arrays or torch tensors alike."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PageTable:
    """Maps a row's key `j` to `slot = pages[line, j // page_size] * page_size + j % page_size`.

    Attributes:
        pages: int32 `[lines, pages per line]`.
        page_size: Keys per entry. It need not be the cache's page size; multiples of 8 are fastest.
        requests: int32 or int64 `[rows]`, each row's line. Without it, row `i` uses line `i`.
        ratio: Tokens per key. Only `positions=` is affected by it.
    """

    pages: Any
    page_size: int = dataclasses.field(metadata={"static": True})
    requests: Any = None
    ratio: int = dataclasses.field(default=1, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenTable:
    """Maps a row's key `j` to `slot = slots[line, j * ratio] // ratio`.

    Attributes:
        slots: int32 `[lines, tokens per line]`.
        requests: int32 or int64 `[rows]`, each row's line. Without it, row `i` uses line `i`.
        ratio: Tokens per key.
    """

    slots: Any
    requests: Any = None
    ratio: int = dataclasses.field(default=1, metadata={"static": True})


type Table = PageTable | TokenTable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """The chosen keys of each row, as int32 `[rows, k]` with a tail of -1.

    Attributes:
        positions: Ascending positions within the row.
        slots: The cache slot of each position.
    """

    positions: Any
    slots: Any
