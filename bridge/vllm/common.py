"""What vLLM's adapters share."""

import functools
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor


@functools.cache
def vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.{module}")


def batch_of(layer_name: str) -> Any:
    """A layer's metadata for this step. None while vLLM measures its memory."""
    by_layer = vllm("forward_context").get_forward_context().attn_metadata
    return by_layer.get(layer_name) if isinstance(by_layer, dict) else None


class Layout(NamedTuple):
    """Of a tensor, less its number of rows. Only the model knows these, so warming up takes them from earlier calls."""

    row: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.shape[1:], x.stride(), x.data_ptr() % 16 // x.itemsize, x.dtype, x.device)

    def blank(self, rows: int) -> Tensor:
        span = self.offset + rows * self.strides[0]
        room = torch.empty(span, dtype=self.dtype, device=self.device)
        return room.as_strided((rows, *self.row), self.strides, self.offset)
