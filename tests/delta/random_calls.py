"""The delta rule's part of `tests.random_calls`. Each function takes a `Draw`."""

import functools

import numpy as np

from tests.delta.support import Layer, random_parents
from tests.kda.support import F32
from tests.support import BF16, INT_MAX

POOL = 6


def _layer(d, family, layers, norm=True):
    """Also a function that gives a record of pools that leading axis, and the layer's type of windows."""
    heads = d.one((1, 1), (1, 2), (1, 3), (2, 2), (2, 4)) if family == "gdn" else (d.size(1, 3),) * 2
    flags = dict(channels_first=d.one(False, True), norm=norm and d.one(False, True), bias=d.one(False, True))
    bound, conv_type = d.one(-5.0, None) if family == "kda" else None, d.one(BF16, BF16, F32)

    def pools(make):
        each = [vars(record := make()) for _ in range(max(layers, default=1))]
        members = {name: np.stack([x[name] for x in each]) if layers else each[0][name] for name in each[0]}
        return type(record)(**members | dict(conv=members["conv"].astype(conv_type)))

    return Layer(family, heads, d.one(F32, BF16), bound=bound, pool=POOL, seed=d.seed(), **flags), pools


def _deal(d, count):
    """A pool's rows, each at most once. In a large batch most requests are padding."""
    return d.rng.permutation([*range(POOL), *d.spoil(np.zeros(max(count - POOL, 2), int), POOL, 1)])[:count]


def _requests(d, layer, tokens):
    return d.grid(1600 / (layer.values * tokens), 1, 2048)[1]


def _row_starts(d, requests, rows):
    """Ascending, and perhaps beyond either end."""
    bounds = np.sort(d.rng.choice([*range(rows + 1), *[-5, 0, 0, rows, INT_MAX] * (1 + rows // 30)], requests + 1))
    return d.index(bounds)


def _arguments(d, layer, pools, slots, tokens, is_packed, columns=3):
    """`tokens` is a list of none or one. Padding has NaN."""
    rows = len(slots) * max(tokens, default=1)
    x = layer.arguments([], *([rows] if is_packed else [len(slots), *tokens]))
    x |= dict(state=pools(lambda: layer.state(columns)), slots=d.index(slots), beta=x["beta"].astype(d.one(BF16, F32)))
    if is_packed:
        return x | dict(row_starts=_row_starts(d, len(slots), rows))
    padding = ~np.isin(slots, range(POOL))
    x["qkv"][padding] = x["gate"][padding] = x["beta"][padding] = np.nan
    return x


def _scratch(d, layer, pools, requests, tokens, is_tree):
    is_ring = d.one(False, True)
    x = dict(scratch=pools(lambda: layer.scratch(tokens + 1, is_ring)), scratch_rows=d.index(_deal(d, requests)))
    x |= dict(ring_rows=d.index(_deal(d, requests))) if is_ring and d.one(False, True) else {}
    return x | (dict(parents=d.index(d.spoil(random_parents(d.rng, requests, tokens), tokens))) if is_tree else {})


def _verify(family, d):
    (layers, where), (is_tree, is_packed) = d.layer(), d.in_turn([(0, 0), (1, 0), (0, 1), (1, 1), (0, 0)])
    (layer, pools), tokens = _layer(d, family, layers), d.size(1, d.one(15, 15, 63))
    requests = _requests(d, layer, tokens)
    x = _arguments(d, layer, pools, _deal(d, requests), [tokens], is_packed) | where
    x |= dict(chunked=d.one(False, True), round_conv=d.one(False, True))
    return x | _scratch(d, layer, pools, requests, tokens, is_tree)


def _decode(family, d):
    (layers, where), (by_token, is_packed) = d.layer(), d.in_turn([(0, 0), (1, 1), (0, 0), (1, 0), (0, 1)])
    (layer, pools), tokens = _layer(d, family, layers), d.size(1, 5) if by_token else 1
    requests = _requests(d, layer, tokens)
    if not by_token:
        return _arguments(d, layer, pools, _deal(d, requests), [], is_packed) | where
    table = np.full((requests, tokens), -1)
    live = d.rng.permutation(requests)[: POOL // tokens]
    table[live] = d.rng.permutation(POOL)[: live.size * tokens].reshape(-1, tokens)
    accepted = d.spoil(d.rng.integers(1, tokens + 1, requests), tokens + 1)
    x = _arguments(d, layer, pools, table[:, 0], [tokens], is_packed, columns=tokens + 2)
    return x | where | dict(token_slots=d.index(table), accepted=d.index(accepted), skip_slot=0)


def _prefill(family, d):
    (layers, where), requests = d.layer(), d.one(1, 3, 5, 40 if d.scale == 1 else 2)
    (layer, pools), tokens = _layer(d, family, layers, norm=False), -(-d.size(1, 100 + 500 * d.scale) // requests)
    slots, track_slots = _deal(d, 2 * requests).reshape(2, -1)
    x = _arguments(d, layer, pools, slots, [tokens], is_packed=True) | where
    lengths = d.index(d.spoil(64 * d.rng.integers(1, 3, requests), 128))
    x |= d.one({}, dict(track_slots=d.index(track_slots), track_lengths=lengths))
    return x | d.one({}, dict(has_state=d.rng.integers(0, 3, requests).astype(d.one(bool, np.int32))))


def kda_commit(d):
    (layer, pools), is_tree = _layer(d, d.one("gdn", "kda"), d.one((), (2,))), d.in_turn([False, True])
    count = _requests(d, layer, tokens := d.size(1, 64 if is_tree else 15))
    slots, track_slots = map(d.index, _deal(d, 2 * count).reshape(2, -1))
    accepted, steps = (d.index(d.spoil(d.rng.integers(low, tokens + 2, count), tokens + 2)) for low in (1, 0))
    x = dict(state=pools(layer.state), slots=slots, accepted=accepted) | _scratch(
        d, layer, pools, count, tokens, is_tree
    )
    return x | d.one({}, dict(track_slots=track_slots, track_steps=steps))


BY_NAME = {"kda_commit": kda_commit} | {
    f"{family}{phase.__name__}": functools.partial(phase, family)
    for family in ("gdn", "kda")
    for phase in (_verify, _decode, _prefill)
}
