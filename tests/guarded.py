"""Calls of the bridge in which every tensor, result and part of the scratch lies between guard bytes of its own."""

import math
import random
from unittest import mock

import jax
import torch

from pallas_kernels import bridge
from pallas_kernels.bridge import direct
from pallas_kernels.op import OPS
from tests.support import DEVICE, map_arrays, tensors

POISON = 0x7F
"""Huge as any integer or wide float, and NaN as FP8."""


class Guards:
    def __init__(self, margin=256, device=DEVICE):
        self.margin, self.device, self.rooms, self.written = margin, device, [], []

    def empty(self, shape, dtype, gap=0, shift=0):
        """With `gap` bytes after each index of the first axis, and starting `shift` elements off alignment."""
        strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        if len(shape) > 1:
            strides[0] += gap // dtype.itemsize
        size = (shift + (shape[0] * strides[0] if shape else 1)) * dtype.itemsize
        room = torch.full((2 * self.margin + -(-size // 16) * 16,), POISON, dtype=torch.uint8, device=self.device)
        self.rooms.append(room)
        return room.view(dtype).as_strided(shape, strides, self.margin // dtype.itemsize + shift)

    def place(self, arguments, layout_seed, gaps=(0, 48, 1024)):
        """The scorer in tiles cannot take a gap of 48."""
        layouts = random.Random(layout_seed)

        def one(x, shift=0):
            return self.empty(x.shape, x.dtype, layouts.choice(gaps), shift).copy_(x)

        given = tensors(arguments, "cpu")
        placed = map_arrays(one, {name: x for name, x in given.items() if name != "scores"}, torch.Tensor)
        if "scores" in given:
            placed["scores"] = one(given["scores"], layouts.choice([0, 0, 1, 3]))
        return placed

    def call(self, name, placed):
        """Everything that the op may write is noted, for `assert_nothing_else_changed`."""
        self.before = [room.clone() for room in self.rooms]
        self.written += jax.tree.leaves((placed.get(OPS[name].updates), placed.get("out")))

        def allocate(plan, _, sizes, given, addresses):
            made = [self.empty(shape, dtype) for (shape, _), dtype in zip(sizes.results, plan.dtypes, strict=True)]
            given += made
            made += [self.empty((span,), torch.uint8) for span in sizes.spans[len(given) :]]
            addresses += [x.data_ptr() for x in made]
            self.written += made

        with mock.patch.object(direct.Plan, "_allocate", allocate):
            return getattr(bridge, name)(**placed, implementation="pallas")

    def assert_nothing_else_changed(self):
        """It overwrites the results."""
        for x in self.written:
            x.view(getattr(torch, f"int{8 * x.itemsize}")).fill_(int.from_bytes([POISON] * x.itemsize))
        changed = {x.untyped_storage().data_ptr() for x in self.written}
        for i, room in enumerate(self.rooms):
            assert (room == POISON).all() if room.data_ptr() in changed else torch.equal(room, self.before[i])
