"""Each array of each op in turn is spread over 10 GiB, where an offset of 32 bits would wrap."""

import functools

import jax
import numpy as np
import pytest
import torch

from pallas_kernels import bridge
from tests.random_calls import NAMES, random_call
from tests.support import DEVICE, assert_same, has_kernels, tensors

ROOM, PITCH = 10 * 2**30, 1024
"""Tables reach only the first half of a pool. Rows stay a multiple of `PITCH` apart, as the scorer in tiles needs."""
STATED_LIMITS = "a request's tokens under 2 GiB apart", "must have contiguous pages"


def spread(x, room, axis):
    """The same values, with one axis reaching across the room. The axes before it lie side by side in its gaps."""
    dense = x.movedim(axis, 0).contiguous()
    strides = ROOM // len(dense) // PITCH * PITCH // x.itemsize, *dense.stride()[1:]
    return room.view(x.dtype).as_strided(dense.shape, strides).copy_(dense).movedim(0, axis)


def assert_alike_when_spread(name, arguments, room):
    function = functools.partial(getattr(bridge, name), implementation="pallas")
    want, (leaves, tree) = function(**tensors(arguments)), jax.tree.flatten(arguments)
    for i, x in enumerate(leaves):
        for axis in range(min(np.ndim(x) - 1, 2)):
            if x.shape[axis] > 1 and x.size:
                given = tensors(leaves)
                given[i] = spread(given[i], room, axis)
                try:
                    assert_same(function(**tree.unflatten(given)), want)
                except Exception as error:
                    error.add_note(f"In {name}, with axis {axis} of an array {x.shape} spread out.")
                    if not any(limit in str(error) for limit in STATED_LIMITS):
                        raise


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("shape", range(3))
def test_every_op_gives_the_same_bits_from_arrays_past_four_gibibytes(shape, pytestconfig):
    """One test for all ops, so that few workers hold a room at once."""
    room = torch.empty(ROOM, dtype=torch.uint8, device=DEVICE)
    for name in NAMES:
        if has_kernels(name, pytestconfig.getoption("--arch")):
            assert_alike_when_spread(name, random_call(name, shape, 0), room)
