"""The sizes with which adapters make their calls, and warm them up."""

import torch

from pallas_kernels.indexer.config import FLOAT_WIDTHS


def doublings(most: int) -> list[int]:
    """The powers of two below `most`, and that."""
    return [*(1 << i for i in range((most - 1).bit_length())), most]


def table_widths(most: int) -> set[int]:
    """In keys. A kernel over FP8 keys depends on its table's width only within a few ranges, and these reach all."""
    return {min(width, most) for width in FLOAT_WIDTHS}


def pages_for(pages: torch.Tensor, keys: int, page_size: int) -> torch.Tensor:
    """The part of a page table that is needed, since scratch grows with its width."""
    return pages[:, : max(-(-keys // page_size), 1)]


def rows_each(rows: int, promised: int) -> int:
    return promised if promised > 1 and rows % promised == 0 else 1
