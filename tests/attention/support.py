"""Caches in every format, with poison wherever nothing may be read, and an oracle in float64."""

import numpy as np

import pallas_kernels as pk
from tests.support import BF16, E4M3, INT_MAX

SCALE = 0.07
FORMATS = "bf16", "no rope", "scaled", "paged"
HOSTILE = [-1, -7, -(2**31), 2**26, INT_MAX]


def latent_cache(rng, kind, count, page=8):
    """And what it holds. Odd slots are NaN."""
    width = 512 if kind in ("no rope", "paged") else 576
    values = rng.standard_normal((count, width), np.float32).astype(BF16)
    values[1::2] = np.nan
    if kind in ("bf16", "no rope"):
        return values, values.astype(np.float64)
    coded, each = (512, 128) if kind == "scaled" else (448, 64)
    exponents = rng.integers(119, 123, (count, 8), np.uint8)
    scales = 2.0 ** (exponents[:, :7] - 127.0) if kind == "paged" else rng.uniform(0.01, 0.03, (count, 4))
    spread = (scales := scales.astype(np.float32)).repeat(each, 1)
    codes = (values[:, :coded].astype(np.float32) / spread).clip(-448, 448).astype(E4M3)
    rest = values[:, coded:].copy()
    held = np.hstack([codes.astype(np.float64) * spread, values[:, coded:].astype(float)])
    if kind == "scaled":
        return np.hstack([x.view(np.uint8) for x in (codes, scales, rest)]), held
    rows = np.hstack([codes.view(np.uint8), rest.view(np.uint8)]).reshape(count // page, -1)
    return np.hstack([rows, exponents.reshape(len(rows), -1)]).reshape(-1, page, 584), held


def some_slots(rng, rows, k, count, share=0.1):
    """Even ones. Some are bad, and every other row ends early."""
    slots = 2 * rng.integers(0, count // 2, (rows, k))
    slots = np.where(rng.random(slots.shape) < share, rng.choice([*HOSTILE, count], slots.shape), slots)
    ends = np.where(np.arange(rows) % 2, rng.integers(0, k + 1, rows), k)
    return np.where(np.arange(k) < ends[:, None], slots, -1).astype(np.int32)


def latent_call(seed, kind, rows, heads, k, *, extra=0, sink=False, count=512):
    """The arguments, and a function from a row to its keys."""
    rng = np.random.default_rng(seed)
    call, held = dict(scale=SCALE, return_lse=True), {}
    for prefix, width, page in [("", k, 8), ("extra_", extra, 2)][: 1 + bool(extra)]:
        call[f"{prefix}cache"], held[prefix] = latent_cache(rng, kind, count, page)
        call[f"{prefix}slots"] = some_slots(rng, rows, width, count)
    call["q"] = (1.5 * rng.standard_normal((rows, heads, held[""].shape[1]), np.float32)).astype(BF16)
    call["sink"] = rng.normal(3, 3, heads).astype(np.float32) if sink else None

    def keys(row):
        lists = {prefix: call[f"{prefix}slots"][row] for prefix in held}
        return np.vstack([held[prefix][x[(x >= 0) & (x < count)]] for prefix, x in lists.items()])

    return call, keys


def block_call(seed, dtype, rows, heads, kv_heads, count, block_size=128, page=None, capacity=1024, sink=False):
    """The arguments, and a function from a row and a KV head to its keys and values."""
    rng, slots, size = np.random.default_rng(seed), 640, page or 1
    k, v = rng.standard_normal((2, slots, kv_heads, 128), np.float32).astype(dtype)
    for pool in k, v:
        pool.reshape(-1, 2, size, kv_heads, 128)[:, 1] = np.nan
    entries, lines = some_slots(rng, 6, capacity // size, slots // size, 0.05)[::2], rng.integers(0, 3, rows)
    table = pk.PageTable(entries.copy(), page, lines) if page else pk.TokenTable(entries.copy(), lines)
    lengths = rng.integers(capacity // 2, capacity + 9, rows).astype(np.int32)
    blocks = rng.integers(-1, capacity // block_size + 1, (kv_heads, rows, count)).astype(np.int32)
    blocks[:, 1::3, count // 2 :] = rng.choice(HOSTILE)
    q = (2 * rng.standard_normal((rows, heads, 128), np.float32)).astype(BF16)
    call = dict(q=q, k=k, v=v, table=table, lengths=lengths, blocks=blocks, block_size=block_size, return_lse=True)
    call |= dict(scale=SCALE, sink=rng.normal(3, 3, heads).astype(np.float32) if sink else None)

    def keys(row, head):
        places = (blocks[head, row, :, None].astype(int) * block_size + np.arange(block_size)).ravel()
        places = places[(places >= 0) & (places < min(lengths[row], entries.shape[1] * size))]
        found = entries[lines[row], places // size].astype(int) * size + places % size
        return [x[found[(found >= 0) & (found < slots)], head].astype(np.float64) for x in (k, v)]

    return call, keys


def exactly(q, keys, values, sink):
    logits = SCALE * q.astype(np.float64) @ keys.T
    lse = np.logaddexp.reduce(logits, 1, initial=-np.inf)
    lse = lse if sink is None else np.logaddexp(lse, sink)
    return np.exp(logits - lse[:, None]) @ values, lse


def assert_attends_alike(got, want):
    """Weights and results are rounded to BF16. Each head is held to its own size."""
    (out, *lse), (right, *right_lse) = (x if isinstance(x, tuple) else (x,) for x in (got, want))
    assert out.shape == right.shape and out.dtype == BF16
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (out.astype(float) - right.astype(float), right.astype(float)))
    assert (errors <= 0.02 * sizes + 1e-30).all(), np.nanmax(errors / sizes.clip(1e-30))
    for a, b in zip(lse, right_lse, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=0.02)
