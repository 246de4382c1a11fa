"""Widens FP4 keys to BF16 in registers, and lays the query out to match.

A lane's 16 payload bytes are one scale group. Each of their words becomes four BF16 pairs, (code p, code p + 4),
and the query's columns are permuted the same way, so the keys never pass through shared memory.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.gpu import floats, lanes, memory, packed, tensor_core
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value

HEAD_DIM = 128
_BOTH_EXPONENTS = 1 << 7 | 1 << 23
_TWO_TO_THE_126 = 253 * _BOTH_EXPONENTS
_SIGNS_AND_CODES = lanes.i32(0x81C081C0)
_BF16 = np.dtype(jnp.bfloat16)


def _spread(word: Value) -> list[Value]:
    """Each code's sign and magnitude bits, moved to a BF16's sign and lowest exponent bits: its value times 2^-126."""
    pairs = []
    for signs, magnitudes in ((word << 8, word << 2), (word, lanes.shift_right(word, 6))):
        two_codes = lanes.merge_bits(0x88008800, signs, magnitudes)
        pairs += [(two_codes << 4) & _SIGNS_AND_CODES, two_codes & _SIGNS_AND_CODES]
    return pairs


def decode(payloads: Sequence[Sequence[Value]], exponents: Sequence[Value]) -> list[list[Value]]:
    """Sixteen BF16 pairs for each scale group, given its four words and its E8M0 byte."""
    groups = [[pair for word in words for pair in _spread(word)] for words in payloads]

    def usual() -> tuple[list[list[Value]], list[Value]]:
        """One factor undoes the 2^-126 and applies the scale."""
        return groups, [(exponent + 126) * _BOTH_EXPONENTS for exponent in exponents]

    def large() -> tuple[list[list[Value]], list[Value]]:
        """That factor would overflow. Keys above 12 are rare after an RMSNorm, so a branch is cheaper for them."""
        values = [[packed.multiply_pairs(pair, _TWO_TO_THE_126, pure=False) for pair in group] for group in groups]
        return values, list(map(_scale, exponents))

    values, scales = lax.cond(lanes.largest(exponents) > 128, large, usual)
    return [[packed.multiply_pairs(pair, scale) for pair in group] for group, scale in zip(values, scales, strict=True)]


def _scale(exponent: Value) -> Value:
    """An E8M0 byte as a BF16 pair. Bytes 0 and 255 are 2^-127 and NaN: the top mantissa bit makes them so."""
    is_end = (exponent == 0) | (exponent == 255)
    return exponent * _BOTH_EXPONENTS + lanes.pick(is_end, _BOTH_EXPONENTS >> 1, 0)


def padded(heads: int) -> int:
    """The tensor cores take heads in eights."""
    return -(-heads // 8) * 8


def _exists(head: Value, first: int, heads: int) -> Value:
    """For a head of the eight from `first` on."""
    return True if first + 8 <= heads else head < heads


def fetch_query(q: Global, thread: Value, heads: int) -> list[list[Value]]:
    """This thread's eight columns of every eighth head of one row, as BF16 pairs."""
    column, fetched = (thread & 3) * 32 + (thread >> 5) * 8, []
    for first in range(0, heads, 8):
        head = first + (thread >> 2 & 7)
        fetched.append(q[head].words(column, 8, where=_exists(head, first, heads)))
    return [floats.convert(words, q.dtype, _BF16) for words in fetched]


def stage_query(fetched: list[list[Value]], thread: Value, operand: Shared) -> None:
    """Stores what `fetch_query` read as the tensor cores' right operand."""
    mine = operand + tensor_core.operand_index(thread >> 2 & 7, (thread >> 5) * 4, thread & 3, HEAD_DIM)
    for i, words in enumerate(fetched):
        for code in range(4):
            pair = lanes.permute_bytes(words[code // 2], words[code // 2 + 2], 0x7632 if code % 2 else 0x5410)
            mine.store(tensor_core.operand_index(8 * i, code, 0, HEAD_DIM), pair)
    tensor_core.publish_operand()


def fetch_weights(weights: Global, thread: Value, heads: int) -> list[Value]:
    """The BF16 pairs of one row's head weights that match this thread's columns of the product."""
    size, mine = weights.dtype.itemsize, (thread & 3) * 2
    pointer = weights.at(mine)

    def fetch(first: int, i: int) -> Value:
        where = _exists(first + mine + i, first, heads)
        return pointer.load(
            size, offset=(first + i) * weights.strides[0], where=where, other=None if where is True else 0
        )[0]

    values = [fetch(first, i) for first in range(0, heads, 8) for i in (0, 1)]
    return floats.convert(memory.pack(values, size), weights.dtype, _BF16)


def weight_words(heads: int) -> int:
    """Of shared memory for one row: a run for each lane of a quad."""
    return 4 * (4 if heads <= 32 else 8)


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
            half[-1] &= lanes.pick(real > 1, -1, lanes.pick(real > 0, 0xFFFF, 0))
    return tensor_core.sum_rows(*terms)
