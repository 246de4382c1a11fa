"""Random calls of every op that has a kernel, with hostile indices, and poison wherever nothing may be read.

Shapes and options follow one seed and values another, so that many calls share their compiled kernels.
"""

import dataclasses
import math
import random

import numpy as np

import pallas_kernels as pk
from pallas_kernels.op import OPS
from tests.attention import support as attention
from tests.delta import random_calls as delta
from tests.fp8.support import cache_of, random_keys
from tests.support import BF16, E4M3, E5M2, INT_MAX, candidate_lists, few_bit_rope, random_scores, vectors

F32, F16 = np.float32, np.float16
HOSTILE = [-1, -7, -(2**31), 2**26, 2**30, INT_MAX]
FP8_CACHES = "e4m3", "tiles", "bf16", "pages"
LAYER_CACHES = "fp4", "fp4", "tiles", "e4m3", "tiles", "fp4", "bf16", "fp4", "pages", "fp4"
"""Shapes take them in turn. "tiles" are FP8 pages of the sizes that the scorer in tiles needs."""


class Draw:
    def __init__(self, name, shape_seed, seed, scale):
        """`scale` multiplies the work of the largest calls."""
        self.shapes, self.rng = random.Random(f"{name} {shape_seed}"), np.random.default_rng([shape_seed, seed])
        self.scale = scale * [1, 1 / 8, 1, 1 / 64][shape_seed % 4]
        self.turn = shape_seed

    def in_turn(self, options):
        return options[self.turn % len(options)]

    def one(self, *options):
        return self.shapes.choice(options)

    def size(self, low, high):
        return round(math.exp(self.shapes.uniform(math.log(low), math.log(max(high, low)))))

    def k(self):
        """The models' own have kernels of their own."""
        return self.one(512, 2048, *(self.size(1, 4096) for _ in range(2)))

    def grid(self, work, most_rows, widest):
        """Rows and a width that share the work."""
        work = max(work * self.scale, 1)
        rows = self.size(1, min(most_rows, work))
        width = min(max(work / rows, 1), widest)
        return rows, self.size(width / 2 + 0.5, width)

    def seed(self):
        return self.rng.integers(2**30)

    def index(self, x):
        return np.asarray(x).astype(self.one(np.int32, np.int64))

    def spoil(self, x, limit, share=0.15):
        """With some elements outside `range(limit)`."""
        bad = self.rng.choice([*HOSTILE, limit, limit + 1], np.shape(x))
        return np.where(self.rng.random(np.shape(x)) < share, bad, x)

    def lengths(self, rows, width):
        kinds = [self.rng.integers(0, high + 1, rows) for high in (width, width, min(width, 130))]
        return self.spoil(np.choose(self.rng.integers(0, 4, rows), [*kinds, np.full(rows, width)]), width)

    def layer(self):
        """A leading axis for the pools, and the keyword that chooses from it."""
        on_device = self.index(self.spoil(self.rng.integers(2), 2))
        return self.one(((), {}), ((), {}), ((2,), {"layer": 1}), ((2,), {"layer": on_device}))

    def grid_values(self, shape, steps, dtype):
        """Sums of their products are exact in any order."""
        return (self.rng.integers(-steps, steps + 1, shape, np.int8) / F32(steps)).astype(dtype)

    def span(self, lines, keys, capacity, slots, ratio):
        starts, seen = self.spoil(self.rng.integers(0, slots, len(lines)), slots)[lines], np.zeros(slots, bool)
        for start, count in zip(starts, keys.clip(0, capacity), strict=True):
            seen[max(start, 0) : max(start + count, 0)] = True
        return pk.Span(self.index(starts), capacity, ratio), seen

    def table(self, lines, keys, capacity, slots, ratio=1, in_tiles=False):
        """For rows that see `keys` of their `lines`. Also returns which of the `slots` any of them sees."""
        kind, count = "pages" if in_tiles else self.one("pages", "pages", "tokens", "list", "span"), len(lines)
        if kind == "span":
            return self.span(lines, keys, capacity, slots, ratio)
        size = self.one(*[1, 8, 12, 16] * (not in_tiles), 64, 128) if kind == "pages" else 1
        columns, limit = -(-capacity // size), slots // size
        longest = np.zeros(count, np.int64)
        np.maximum.at(longest, lines, keys.clip(0, columns * size))
        used = np.arange(columns * size) < longest[:, None]
        live = self.spoil(self.rng.integers(0, limit // 2, (count, columns)), limit, self.rng.choice([0, 0.02, 0.5]))
        entries = np.where(used[:, ::size], live, self.spoil(self.rng.integers(0, limit, live.shape), limit, 0.5))
        reached, seen = (entries[..., None] * size + np.arange(size)).reshape(count, -1)[used], np.zeros(slots, bool)
        seen[reached[(reached >= 0) & (reached < slots)]] = True
        requests = self.spoil(np.arange(count), count, 0.05)[lines]
        if kind == "list":
            starts = (requests * capacity).clip(-(2**31), INT_MAX)
            return pk.SlotList(self.index(entries.ravel()), self.index(starts), capacity, ratio), seen
        if kind == "pages":
            return pk.PageTable(self.index(entries), size, self.index(requests), ratio), seen
        tokens = (entries * ratio).clip(-(2**31), INT_MAX).repeat(ratio, 1)
        return pk.TokenTable(self.index(tokens), self.index(requests), ratio), seen

    def starts(self, rows, requests):
        """Ascending, and often short of the last row."""
        return np.sort([0, *self.rng.integers(0, rows + rows // 4 + 1, requests).clip(max=rows)])


def _poisoned_scores(d, work, lengths_only=False):
    rows, width = d.grid(work, 600, 2**21)
    scores, lengths = random_scores(d.seed(), rows, width, d.one(F32, F32, BF16, F16)), d.lengths(rows, width)
    starts = None if lengths_only or d.one(False, True) else d.index(d.spoil(d.rng.integers(0, 20, rows), width))
    column = np.arange(width) - (0 if starts is None else starts.clip(0, width)[:, None])
    scores[(column < 0) | (column >= lengths[:, None])] = d.rng.choice([np.inf, np.nan])
    return dict(scores=scores, lengths=d.index(lengths)), starts


def top_k(d):
    arguments, starts = _poisoned_scores(d, 2**21)
    (rows, width), options = arguments["scores"].shape, dict(k=d.size(1, 4096), return_values=d.one(False, True))
    if d.one(False, True):
        options["offsets"] = d.index(d.rng.integers(-9, 2**30, rows))
    if d.one(False, False, True):
        options["table"] = d.table(np.arange(rows), arguments["lengths"], min(width, 2**20), 4096, d.one(1, 2))[0]
    return arguments | options | {"starts": starts, "order": d.one("index", "score")}


def best_candidates(d):
    return _poisoned_scores(d, 2**21, lengths_only=True)[0] | {"num_candidates": d.size(1, 4096)}


def _rope(d, tokens):
    rope = few_bit_rope(d.seed(), tokens, d.one(1, 2))
    return dataclasses.replace(rope, positions=d.index(d.spoil(rope.positions, len(rope.table))))


def quantize_fp4(d):
    leading, dtype = d.grid(8000, 40, 8000)[: d.one(1, 2, 2)], d.one(BF16, F16, F32)
    return dict(x=vectors(d.seed(), *leading, dtype=dtype, spread=12), ties=d.one("even", "zero"))


def store_fp4_keys(d):
    count, page, (layers, layer) = d.grid(20000, 1, 20000)[1], d.one(8, 64), d.layer()
    cache = d.rng.integers(0, 256, (*layers, count // page + 1, 68 * page), np.uint8)
    slots, distinct = cache.shape[-2] * page, d.one(False, True)
    arguments = dict(cache=cache, slots=d.index(d.spoil(d.rng.choice(slots, count, not distinct), slots)), **layer)
    options = dict(ties=d.one("even", "zero"), skip_slot=d.one(None, 0), distinct=distinct)
    fused = d.one("nothing", "rope", "both")
    keys = vectors(d.seed(), count, dtype=d.one(BF16, F16, F32) if fused == "nothing" else BF16, spread=12)
    if fused == "both":  # With equal magnitudes, no order of summation changes a rounding.
        keys = np.copysign(2.0 ** d.rng.integers(0, 9, (count, 1)), keys.astype(F32)).astype(BF16)
        options["norm"] = pk.RmsNorm(vectors(d.seed(), spread=2))
    return arguments | options | {"keys": keys, "rope": None if fused == "nothing" else _rope(d, count)}


def prepare_fp4_queries(d):
    rows, heads = d.grid(6000, 300, 64)
    weights = d.rng.normal(size=(rows, heads)).astype(d.one(BF16, F32))
    return dict(q=vectors(d.seed(), rows, heads), weights=weights, rope=_rope(d, rows), weight_scale=0.0123)


def _fp8_steps(d, *shape):
    """Vectors and options, with which no order of summation changes a rounding. Their mean is 0, their size 2^n."""
    rope = _rope(d, shape[0])
    rope = d.one(None, rope, *(pk.LeadingRope(rope.table, rope.positions, pairs) for pairs in (False, True)))
    signs = d.rng.permuted(np.tile(np.repeat([-1, 1], 64), (*shape, 1)), axis=-1)
    options = {name: d.one(False, True) for name in ("hadamard", "round_scale", "fused")}
    return (signs * 2.0 ** d.rng.integers(4, 9, (*shape, 1))).astype(d.one(BF16, F16, F32)), dict(rope=rope, **options)


def store_fp8_keys(d):
    count, page, (layers, layer) = d.grid(20000, 1, 20000)[1], d.one(8, 64), d.layer()
    slots, distinct, (keys, options) = (count // page + 1) * page, d.one(False, True), _fp8_steps(d, count)
    cache = cache_of(d.one("pages", "e4m3"), *random_keys(d.rng, *layers, slots), page)
    weight, bias = d.grid_values((2, 128), 16, d.one(BF16, F32))
    options["norm"] = d.one(None, pk.RmsNorm(weight), pk.LayerNorm(weight, bias))
    options |= dict(skip_slot=d.one(None, 0), distinct=distinct, **layer)
    slots = d.index(d.spoil(d.rng.choice(slots, count, not distinct), slots))
    return dict(cache=cache, keys=keys, slots=slots, **options)


def prepare_fp8_queries(d):
    q, options = _fp8_steps(d, *d.grid(6000, 300, 64))
    return dict(q=q, weights=d.grid_values(q.shape[:2], 64, d.one(BF16, F32)), weight_scale=2**-6, **options)


def _fp4_vectors(d, shape, layers, page, seen):
    payload = d.rng.integers(0, 256, (*layers, 4096, 64), np.uint8)
    scales = d.rng.choice(np.uint8([125, 126, 127, 128, 129]), (*layers, 4096, 4), p=[0.3, 0.3, 0.3, 0.098, 0.002])
    payload[..., ~seen, :] = scales[..., ~seen, :] = 0xFF
    cache = np.concatenate([x.reshape(*layers, 4096 // page, -1) for x in (payload, scales)], -1)
    if d.one(False, False, True):  # Packed, and no larger than the others, so that the sums stay exact.
        q, scales = d.rng.integers(0, 256, (*shape, 64), np.uint8), d.rng.choice(np.uint8([124, 125]), (*shape, 4))
        return dict(q=q, q_scales=scales, cache=cache)
    return dict(q=d.grid_values((*shape, 128), 8, BF16), cache=cache)


def _plain_vectors(d, kind, shape, layers, page, seen):
    values, scales = random_keys(d.rng, *layers, 4096)
    values[..., ~seen, :], scales[..., ~seen] = np.nan, np.nan
    q = random_keys(d.rng, *shape)[0].astype(E4M3 if kind == "tiles" else d.one(E4M3, BF16))
    return dict(q=q, cache=cache_of(kind.replace("tiles", "pages"), values, scales, page))


def _scoring_inputs(d, caches):
    """Also returns the capacity."""
    each, (requests, capacity) = d.one(1, 1, 1, 2, 6, 19), d.grid(2**18, 40, 2**18)
    rows, capacity, ratio, kind = requests * each, -(-capacity // each), d.one(1, 2), d.in_turn(caches)
    heads, page, (layers, options) = d.one(4, 8, 21, 32, 32, 40, 64), d.one(8, 64, 128), d.layer()
    if kind == "tiles":
        heads, page = d.one(24, 32, 64), d.one(64, 128)
    if each > 1 and d.one(False, True):
        starts, row = d.starts(rows, requests), np.arange(rows)
        lines = np.where(row < starts[-1], np.searchsorted(starts, row, "right") - 1, row)
        options["row_starts"] = d.index(starts)
    else:
        lines, options["rows_per_request"] = np.arange(requests).repeat(each), each
    if d.one(False, True):
        options["lengths"] = d.index(keys := d.lengths(rows, capacity))
    else:
        options["positions"] = d.index(positions := d.lengths(rows, capacity * ratio))
        keys = (positions + 1) // ratio
    table, seen = d.table(lines, keys, capacity, 4096, ratio, kind == "tiles")
    sizes = (rows, heads), layers, page, seen
    options |= _fp4_vectors(d, *sizes) if kind == "fp4" else _plain_vectors(d, kind, *sizes)
    return dict(weights=d.grid_values((rows, heads), 8, d.one(BF16, F32)), table=table, **options), capacity


def _candidates(d, arguments, capacity):
    return candidate_lists(d.seed(), len(arguments["q"]), d.size(1, min(capacity / 4, 4096)), capacity)


def fp4_scores(d):
    arguments, capacity = _scoring_inputs(d, ["fp4"])
    return arguments | ({"candidates": _candidates(d, arguments, capacity)} if d.one(False, False, True) else {})


def index_scores(d):
    arguments, capacity = _scoring_inputs(d, FP8_CACHES)
    starts = d.index(d.spoil(d.rng.integers(0, capacity, len(arguments["q"])), capacity))
    more = d.one({}, {"candidates": _candidates(d, arguments, capacity)}, {"starts": starts})
    return arguments if d.in_turn(FP8_CACHES) == "tiles" else arguments | more


def _budget(d, rows, capacity, listed=None):
    is_fp4 = d.in_turn(LAYER_CACHES) == "fp4"
    return d.one(None, pk.scratch_bytes(d.size(1, rows), capacity + 128, candidates=listed, fp4=is_fp4))


def _dense_layer(d):
    arguments, capacity = _scoring_inputs(d, LAYER_CACHES)
    return arguments | dict(k=d.k(), memory_budget=_budget(d, len(arguments["q"]), capacity))


def select_dense(d):
    arguments = _dense_layer(d)
    kept = dict(keep_first=arguments["k"] // 5, keep_last=arguments["k"] // 3)
    return arguments | d.one({}, kept) | d.one({}, {"offsets": d.index(d.rng.integers(-9, 2**30, len(arguments["q"])))})


def select_and_publish(d):
    return _dense_layer(d) | {"num_candidates": d.size(1, 4096)}


def select_from_candidates(d):
    arguments, capacity = _scoring_inputs(d, LAYER_CACHES)
    lists, is_sorted = _candidates(d, arguments, capacity), d.one(False, True)
    if is_sorted:
        lists = np.sort(lists.view(np.uint32)).view(np.int32)
    budget = _budget(d, len(lists), capacity, lists.shape[1])
    return arguments | dict(candidates=lists, is_sorted=is_sorted, k=d.k(), memory_budget=budget)


def expand_pooled(d):
    (rows, k), size = d.grid(2**16, 300, 1024), d.one(1, 3, 4, 64)
    lengths, picks = d.lengths(rows, 2 * k * size), d.spoil(d.rng.integers(0, 2 * k, (rows, k)), 2 * k, 0.02).clip(0)
    picks[np.arange(k) >= d.rng.integers(0, 2 * k, (rows, 1))] = -1
    table, offsets = d.table(np.arange(rows), lengths, 2 * k * size, 4096)[0], d.index(d.rng.integers(0, 2**30, rows))
    places = d.one({}, {"table": table}, {"offsets": offsets})
    return dict(picks=picks.astype(np.int32), lengths=d.index(lengths), pool_size=size, **places)


def keep_tails(d):
    held, listed = d.grid(2**19, 300, 4096)
    requests, rows = d.size(1, 20), d.size(1, held)
    starts = {name: d.index(d.starts(n + 2, requests)) for name, n in (("row_starts", held), ("tail_starts", rows))}
    return dict(candidates=d.rng.integers(-1, 2**18, (held, listed), np.int32), rows=rows, **starts)


def _block_inputs(d, sources=()):
    each, block_size, (layers, layer) = d.one(1, 1, 3, 4, 17), d.one(16, 40, 64, 128, 128), d.layer()
    requests, capacity = d.grid(2**18 / each, 40, 2**17)
    lengths = d.lengths(requests * each, capacity)
    table, seen = d.table(np.arange(requests).repeat(each), lengths, capacity, 4096)
    dtypes = d.one((BF16, BF16), (BF16, BF16), (F16, F16), (BF16, E4M3), (F16, E5M2), (E4M3, E4M3))
    q, keys = (*sources, len(lengths), d.size(1, 4), 128), (*layers, 4096, 128)
    q, keys = (d.grid_values(shape, 4, dtype) for shape, dtype in zip((q, keys), dtypes, strict=True))
    keys[..., ~seen, :] = d.rng.choice([np.nan, 448])
    rule = dict(block_size=block_size, init_blocks=d.one(0, 2), local_blocks=d.one(0, 1, 3), scale=d.one(None, 0.5))
    return dict(q=q, keys=keys, table=table, lengths=d.index(lengths), rows_per_request=each, **rule, **layer)


def _attention(d, rows, heads, depth):
    q, sink = d.rng.standard_normal((rows, heads, depth), F32).astype(BF16), d.rng.normal(2, 3, heads).astype(F32)
    return dict(q=q, scale=0.1, sink=d.one(None, sink), return_lse=d.one(False, True))


def sparse_attention(d):
    (rows, k), kind, call = d.grid(2**17, 300, 2500), d.in_turn(attention.FORMATS[::-1]), {}
    for prefix, width in d.one([("", k)], [("", k), ("extra_", d.size(1, 130))]):
        call[f"{prefix}cache"], held = attention.latent_cache(d.rng, kind, 1024, d.one(2, 64))
        call[f"{prefix}slots"] = d.index(attention.some_slots(d.rng, rows, width, 1024, d.rng.choice([0, 0.1, 0.9])))
    return call | _attention(d, rows, d.size(4, 4 + 124 * min(8 * d.scale, 1)), held.shape[1])


def block_attention(d):
    size, kv_heads, capacity = d.one(16, 40, 128, 128), d.size(1, 3), d.size(100, 5000)
    rows, count = d.grid(2**17 / size, 200, 20)
    lengths = d.lengths(rows, capacity)
    table, seen = d.table(np.arange(rows), lengths, capacity, 2048)
    k, v = d.rng.standard_normal((2, 2048, kv_heads, 128), F32).astype(d.in_turn([BF16, E4M3]))
    k[~seen] = v[~seen] = np.nan
    blocks = d.index(d.spoil(d.rng.integers(0, capacity // size + 1, (kv_heads, rows, count)), capacity))
    call = dict(k=k, v=v, table=table, lengths=d.index(lengths), blocks=blocks, block_size=size, value_scale=0.5)
    return call | _attention(d, rows, kv_heads * d.one(3, 16, 16, 40), 128)


def _place(d):
    world, replicas = d.one((1, 1), (3, 1), (4, 1), (8, 2))
    return dict(rank=d.one(world - 1, d.index(d.rng.integers(world))), world=world, replicas=replicas)


def select_blocks(d):
    return _block_inputs(d) | {"k": d.size(1, 200)}


def block_scores(d):
    place = _place(d)
    if isinstance(place["rank"], np.ndarray):
        place["rank"] = d.index(d.spoil(place["rank"], place["world"]))
    options = dict(score=d.one("max", "max", "lse"), skip_up_to=d.one(0, 16))
    return _block_inputs(d, [place["world"]] * (place["world"] > 3)) | place | options


def local_best_blocks(d):
    place, heads = _place(d), d.size(1, 4)
    rows, columns = d.grid(2**17, 60, 16384 // place["world"])
    shape = *[4] * (place["world"] > 3), heads, rows, columns
    scores = random_scores(d.seed(), math.prod(shape[:-1]), columns, F32).reshape(shape)
    scores[d.rng.random(shape) < 0.02] = d.rng.choice([1e29, 1e30])
    return dict(scores=scores, k=d.size(1, 1024 // place["world"]), **place)


def merge_best_blocks(d):
    world = d.size(1, 64)
    shape = world, d.size(1, 4), d.grid(40, 1, 40)[1], d.size(1, 1024 // world)
    scores = random_scores(d.seed(), world, math.prod(shape[1:]), F32).reshape(shape)
    ids = d.spoil(d.rng.integers(0, 16384, shape), 16384).astype(np.int32)
    return dict(candidates=np.stack([scores.view(np.int32), ids], -1))


NAMES = [name for name in pk.reference.__all__ if OPS[name].launch]


def random_call(name, shape_seed, seed, scale=1):
    """The arguments, in NumPy."""
    return (globals() | delta.BY_NAME)[name](Draw(name, shape_seed, seed, scale))
