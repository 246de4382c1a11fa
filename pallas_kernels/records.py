"""The records that the public functions take and return. They hold JAX arrays or torch tensors alike.

Each is generic in the type of its arrays, as in `Selection[jax.Array]`.
"""

from pallas_kernels.gpu.pytree import pytree, static


@pytree
class PageTable[A]:
    """Maps a row's key `j` to `slot = pages[line, j // page_size] * page_size + j % page_size`.

    Attributes:
        pages: int32 or int64 `[lines, pages per line]`.
        page_size: Keys per entry. It need not be the cache's page size; multiples of 8 are fastest.
        requests: int32 or int64 `[rows]`, each row's line. Without it, row `i` uses line `i`.
        ratio: Tokens per key. Only `positions=` is affected by it.
    """

    pages: A
    page_size: int = static()
    requests: A | None = None
    ratio: int = static(default=1)


@pytree
class TokenTable[A]:
    """Maps a row's key `j` to `slot = slots[line, j * ratio] // ratio`.

    Attributes:
        slots: int32 or int64 `[lines, tokens per line]`.
        requests: int32 or int64 `[rows]`, each row's line. Without it, row `i` uses line `i`.
        ratio: Tokens per key.
    """

    slots: A
    requests: A | None = None
    ratio: int = static(default=1)


@pytree
class PagedTokenTable[A](TokenTable[A]):
    """For adapters: a `TokenTable` of ratio 1 whose pages have consecutive slots, so that one entry tells a page's."""

    page_size: int = static(default=1)


@pytree
class SlotList[A]:
    """Maps a row's key `j` to `slot = slots[starts[row] + j]`: all requests' slots in one list.

    Attributes:
        slots: int32 or int64 `[keys]`.
        starts: int32 or int64 `[rows]`. A key that falls outside the list is invisible.
        capacity: The most keys that a row sees; by default the whole list. Scratch grows with it.
        ratio: Tokens per key. Only `positions=` is affected by it.
    """

    slots: A
    starts: A
    capacity: int | None = static(default=None)
    ratio: int = static(default=1)


@pytree
class Span[A]:
    """Maps a row's key `j` to `slot = starts[row] + j`, for a cache that has each request's keys in one run.

    Attributes:
        starts: int32 or int64 `[rows]`. A row whose start is negative sees nothing.
        capacity: The most keys that a row sees. Scratch grows with it.
        ratio: Tokens per key. Only `positions=` is affected by it.
    """

    starts: A
    capacity: int = static()
    ratio: int = static(default=1)


type Table[A] = PageTable[A] | TokenTable[A] | SlotList[A] | Span[A]


@pytree
class Fp8Cache[A]:
    """A paged cache of FP8 keys, as DeepSeek-V3.2, V4 and GLM-5 have in SGLang and vLLM.

    Attributes:
        pages: uint8 `[pages, 132 * P]` or its `[pages, P, 1, 132]` view, perhaps behind a layer axis. A page is `P`
            keys of 128 e4m3 values, and then their `P` float32 scales.
    """

    pages: A


@pytree
class Keys[A]:
    """A cache that is a plain array of keys. Both members may have a leading layer axis.

    Attributes:
        values: bfloat16 or float8_e4m3fn `[slots, 128]`.
        scales: float32 `[slots]`, by which the keys' scores are multiplied.
    """

    values: A
    scales: A | None = None


type KeyCache[A] = A | Fp8Cache[A] | Keys[A]
"""A bare array is an FP4 cache."""


@pytree
class Rope[A]:
    """Turns the last 64 elements of each vector, as adjacent pairs `(a, b)`, to `(a cos - b sin, a sin + b cos)`.

    Attributes:
        table: floats `[positions, 64]` with cosine and sine in turn, or the same as `[positions, 32, 2]`.
        positions: int32 or int64; each token's position. One outside the table takes its nearest row.
        ratio: Tokens per key. A position is first rounded down to a multiple of it.
    """

    table: A
    positions: A
    ratio: int = static(default=1)


@pytree
class LeadingRope[A]:
    """Turns the first 64 elements of each vector, in pairs `(a, b)`, to `(a cos - b sin, a sin + b cos)`.

    Attributes:
        table: floats `[positions, 64]`: 32 cosines, and then 32 sines.
        positions: int32 or int64; each token's position. One outside the table takes its nearest row.
        interleaved: The pairs are `(2 i, 2 i + 1)`, as in GLM-5, and not DeepSeek-V3.2's `(i, i + 32)`.
    """

    table: A
    positions: A
    interleaved: bool = static(default=False)


@pytree
class LayerNorm[A]:
    """`weight * (x - mean(x)) * rsqrt(variance(x) + eps) + bias` in float32, with floating-point `[128]` members."""

    weight: A
    bias: A | None = None
    eps: float = static(default=1e-6)


@pytree
class RmsNorm[A]:
    """`bf16(weight * (x * rsqrt(mean(x * x) + eps)))` in float32, with a floating-point `weight` of `[128]`."""

    weight: A
    eps: float = static(default=1e-6)


@pytree
class Selection[A]:
    """The chosen keys of each row, as int32 `[rows, k]` with a tail of -1.

    Attributes:
        positions: Ascending positions within the row.
        slots: The cache slot of each position.
    """

    positions: A
    slots: A


@pytree
class KdaWeights[A]:
    """One KDA layer's parameters, for `H` heads and `C = 3 * H * 128` channels in the order q, k, v.

    Each is float32, bfloat16 or float16.

    Attributes:
        conv: `[C, 4]`; the last tap multiplies the newest token.
        a_log: `[H]`.
        dt_bias: `[H * 128]`.
        conv_bias: `[C]`, if the convolution has one.
        norm: `[128]`; the weight of the gated RMSNorm, if the output is to pass through it.
    """

    conv: A
    a_log: A
    dt_bias: A
    conv_bias: A | None = None
    norm: A | None = None


@pytree
class KdaState[A]:
    """The committed state of every request. Both members may have a leading layer axis.

    Attributes:
        recurrent: floats `[slots, H, V, K]`, with `V = K = 128` and K contiguous.
        conv: floats `[slots, 3, C]` or `[slots, C, 3]`; the last three raw inputs, oldest first.
    """

    recurrent: A
    conv: A


@pytree
class KdaSnapshots[A]:
    """Scratch that holds the whole state after each token. Both members may have a leading layer axis.

    Attributes:
        recurrent: `[rows, at least T, H, V, K]`, of the state's dtype.
        conv: `[rows, at least T, 3, C]` or `[..., C, 3]`, of the dtype of the state's.
    """

    recurrent: A
    conv: A


@pytree
class KdaRing[A]:
    """Scratch that holds what is needed to replay each token. All members may have a leading layer axis.

    Attributes:
        k: bfloat16 `[ring rows, H, L, 128]` with `L` at least T; after SiLU, before the L2 norm.
        v: Likewise.
        log_decay: float32 `[ring rows, H, L, 128]`.
        beta: float32 `[ring rows, H, L]`; after the sigmoid.
        conv: As in `KdaSnapshots`.
    """

    k: A
    v: A
    log_decay: A
    beta: A
    conv: A


type KdaScratch[A] = KdaSnapshots[A] | KdaRing[A]
