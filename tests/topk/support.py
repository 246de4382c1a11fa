"""Scores of every type that the kernels take, with each type's extremes among them."""

import numpy as np

from tests.support import BF16, random_scores

DTYPES = np.float32, BF16, np.float16, np.int32, np.int16


def any_scores(seed, shape, dtype):
    """Each row is of another kind: ordinary, random bits, or a few bit patterns from the very ends of the order."""
    rng, (*leading, width), dtype = np.random.default_rng(seed), shape, np.dtype(dtype)
    bits, rows = np.iinfo(f"i{dtype.itemsize}"), int(np.prod(leading))
    ends = np.array([bits.min, bits.min + 1, bits.max, bits.max - 1, -1, -2, 0, 1], bits.dtype)
    lowest = bits.min if dtype.kind == "i" else -1

    def ordinary(i):
        if dtype.kind == "i":
            return rng.integers(-300, 300, width).astype(dtype)
        return random_scores(seed + i // 2, 1, width, dtype)[0]

    def patterned(i):
        anything = rng.integers(bits.min, bits.max, width, bits.dtype, endpoint=True)
        few = rng.random(width) < 3 / width
        kinds = anything, rng.choice(ends, width), *(np.where(few, anything, x) for x in (lowest, bits.max))
        return kinds[(seed + i) // 2 % len(kinds)].astype(bits.dtype).view(dtype)

    return np.stack([(patterned if (seed + i) % 2 else ordinary)(i) for i in range(rows)]).reshape(shape)


def bits_of(x):
    return np.asarray(x).view(f"i{x.dtype.itemsize}")
