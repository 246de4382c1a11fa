"""A score's arithmetic: `sum over heads of bf16(relu(bf16(q . key)) * weight)`. Both scorers call this.

Keys are the tensor cores' left operand, in registers, where each lane of a quad has 32 consecutive elements. That is
not the order in which the tensor cores number columns, but a sum of products allows any order if both sides share it.
So the query, which is the right operand in shared memory, is permuted to match, once for each row.

A lane ends up with its quad's two keys' products with two of every eight heads.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import floats, lanes, memory, packed, tensor_core
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.format import KeyFormat
from pallas_kernels.scoring.vectors import HEAD_DIM

_BF16 = np.dtype(jnp.bfloat16)


def padded(heads: int) -> int:
    """The tensor cores take heads in eights."""
    return -(-heads // 8) * 8


def query_words(heads: int) -> int:
    """Of shared memory for one row."""
    return heads * HEAD_DIM // 2


def weight_words(heads: int) -> int:
    """Likewise: a run for each lane of a quad."""
    return 4 * (4 if heads <= 32 else 8)


def _exists(head: Value, first: int, heads: int) -> Value:
    """For a head of the eight from `first` on."""
    return True if first + 8 <= heads else head < heads


def fetch_query(q: Global, thread: Value, heads: int) -> list[list[Value]]:
    """Eight elements of every eighth head, as BF16 pairs. The quad gives the head, and the lane the quarter."""
    element, fetched = (thread & 3) * 32 + (thread >> 5) * 8, []
    for first in range(0, heads, 8):
        head = first + (thread >> 2 & 7)
        fetched.append(q[head].words(element, 8, where=_exists(head, first, heads)))
    return [floats.convert(words, q.dtype, _BF16) for words in fetched]


def stage_query(fetched: list[list[Value]], thread: Value, operand: Shared, key_format: KeyFormat) -> None:
    """Stores what `fetch_query` read as the tensor cores' right operand."""
    mine = operand + tensor_core.operand_index(thread >> 2 & 7, (thread >> 5) * 4, thread & 3, HEAD_DIM)
    for eighth, pairs in enumerate(fetched):
        for i in range(4):
            mine.store(tensor_core.operand_index(8 * eighth, i, 0, HEAD_DIM), key_format.query_pair(pairs, i))
    tensor_core.publish_operand()


def fetch_weights(weights: Global, thread: Value, heads: int) -> list[Value]:
    """The BF16 pairs of one row's head weights that match this lane's products."""
    size, mine = weights.dtype.itemsize, (thread & 3) * 2
    pointer = weights.at(mine)

    def fetch(first: int, i: int) -> Value:
        where, offset = _exists(first + mine + i, first, heads), (first + i) * weights.fixed_stride(0)
        return pointer.load(size, offset=offset, where=where, other=None if where is True else 0)[0]

    values = [fetch(first, i) for first in range(0, heads, 8) for i in (0, 1)]
    return floats.convert(memory.pack(values, size), weights.dtype, _BF16)


def stage_weights(pairs: Sequence[Value], weights: Shared, row: Value, thread: Value) -> None:
    words = weight_words(8 * len(pairs))
    for i, pair in enumerate(pairs):
        weights.store(row * words + thread * (words // 4) + i, pair, where=thread < 4)


def read_weights(weights: Shared, row: int, thread: Value, heads: int) -> list[Value]:
    words = weight_words(heads)
    mine = weights + (thread & 3) * (words // 4)
    return [pair for i in range(0, words // 4, 4) for pair in mine.load(row * words + i, 4)][: heads // 8]


def multiply(keys: Sequence[Sequence[Value]], queries: Shared, heads: int) -> list[list[Value]]:
    """The rectified products of this quad's two keys with each head, as BF16 pairs."""
    halves = tensor_core.dot_shared(keys[0], keys[1], queries, heads)
    return [[packed.round_to_pair(*pair, relu=True) for pair in zip(x[::2], x[1::2], strict=True)] for x in halves]


def weigh(products: list[list[Value]], weights: Sequence[Value], lacking: int, row: int = 0) -> list[Value]:
    """One row's float32 scores of the two keys, before their last rounding. The last `lacking` heads add nothing."""
    mine = (half[row * len(weights) : (row + 1) * len(weights)] for half in products)
    terms = [list(map(packed.multiply_pairs, half, weights)) for half in mine]
    if lacking:  # Their zeros would make NaN of an infinite key.
        real = 8 - lacking - 2 * (lanes.thread_index() & 3)
        for half in terms:
            half[-1] &= lanes.pick(real > 1, -1, lanes.pick(real > 0, packed.LOW_HALF, 0))
    return tensor_core.sum_rows(*terms)
