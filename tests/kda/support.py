"""KDA problems, and the recurrence in float64 with a bound on what float32 may do differently."""

import dataclasses

import jax
import numpy as np
import torch

import pallas_kernels as pk
from tests.support import BF16, DEVICE, assert_same, ints, map_arrays, tensors

F32 = np.float32


@dataclasses.dataclass
class Problem:
    qkv: np.ndarray
    gate: np.ndarray
    beta: np.ndarray
    weights: pk.KdaWeights
    state: pk.KdaState
    slots: np.ndarray
    scratch: pk.KdaSnapshots | pk.KdaRing
    options: dict

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self):
        return {name: x for name, x in vars(self).items() if name != "options"} | self.options

    def decode_arguments(self):
        """For the first token."""
        first = cut_tokens(dict(qkv=self.qkv, gate=self.gate, beta=self.beta, **self.options), 0)
        return first | dict(weights=self.weights, state=self.state, slots=self.slots)

    def verify(self, ops, **options):
        return ops.kda_verify(**self.arguments() | options)

    def requests(self, rows):
        """The problem of some requests, over the same pools."""
        own = {name: vars(self)[name] for name in ("qkv", "gate", "beta", "slots", "options")}
        return self.replace(**map_arrays(lambda x: x[rows], own, type(self.qkv)))

    def token(self, t):
        """The problem of one token."""
        qkv, gate, beta, options = cut_tokens((self.qkv, self.gate, self.beta, self.options), slice(t, t + 1))
        return self.replace(qkv=qkv, gate=gate, beta=beta, options=options)

    def decode(self, ops, **options):
        return ops.kda_decode(**self.decode_arguments() | options)


def cut_tokens(tree, tokens):
    return map_arrays(lambda x: np.ascontiguousarray(x[:, tokens]), tree)


def problem(
    slots, tokens, *, heads=2, dtype=F32, ring=False, norm=False, bias=False, bound=-5.0, pool=None, layers=(), seed=0
):
    """Pools and scratch are full of noise. All but the scratch are the same for any `dtype` and `ring`."""
    rng, n, channels = np.random.default_rng(seed), len(slots), 3 * heads * 128
    pool = (*layers, pool or n + 2)

    def normal(dtype, *shape, scale=1.0):
        return (rng.standard_normal(shape, F32) * F32(scale)).astype(dtype)

    gate, norm_gate = normal(BF16, 2, n, tokens, heads, 128, scale=2)
    extra = normal(F32, channels) if bias else None, normal(F32, 128) if norm else None
    weights = pk.KdaWeights(
        normal(F32, channels, 4, scale=0.5), normal(F32, heads), normal(F32, heads * 128) - 3, *extra
    )
    state = pk.KdaState(normal(BF16, *pool, heads, 128, 128, scale=0.1).astype(dtype), normal(BF16, *pool, 3, channels))
    qkv, beta = normal(BF16, n, tokens, channels), normal(BF16, n, tokens, heads)
    windows, vectors = normal(BF16, *pool, tokens + 1, 3, channels), (*pool, heads, tokens + 2, 128)
    if ring:
        k, v = normal(BF16, 2, *vectors)
        scratch = pk.KdaRing(k, v, -rng.random(vectors, F32), rng.random(vectors[:-1], F32), windows)
    else:
        scratch = pk.KdaSnapshots(normal(dtype, *pool, tokens + 1, heads, 128, 128), windows)
    options = dict(lower_bound=bound, norm_gate=norm_gate if norm else None)
    return Problem(qkv, gate, beta, weights, state, ints(*slots), scratch, options)


def assert_close(got, want, before=None):
    """Within a BF16 rounding, at each array's own scale; exactly where `want` is still as it was `before`."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = a.astype(F32), b.astype(F32)
        np.testing.assert_allclose(a, b, rtol=2**-6, atol=2**-8 * np.abs(b).max())
    for a, b, old in zip(*map(jax.tree.leaves, (got, want, before)), strict=False):
        kept = (b == old).all(-1) if b.shape[-1] >= 128 else b == old
        assert_same(a[kept], old[kept])


UNIT = 2.0**-24
STEP = 64 * UNIT
"""What one token may add to a row's error, relative to the row and its value.

The two 128-term sums are 12 additions deep, and the L2 norm 9. With the approximate functions (2 to 4 units each, and
the decay's argument as much again) and the products, that makes under 64 roundings of at most a `UNIT` each.
"""


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def length(x):
    return np.linalg.norm(x, axis=-1, keepdims=True)


def in_float64(x, request, round_conv=True):
    """A request's `(outputs [T, H, V], their bound)` and `(states [T, H, V, K], a bound on each row's L2 error)`.

    A token maps a row `s` to `(s * decay) (I - beta k k^T) + beta v k`, which lengthens no error: errors only add up.
    Where a convolution's result lies so near a tie that float32 may round it the other way, that jump is added too.
    """
    x = x.replace(**map_arrays(lambda a: a if a.dtype == np.int32 else a.astype(np.float64), vars(x)))
    w, slot, (_, tokens, heads, _) = x.weights, x.slots[request], x.gate.shape
    raw = np.concatenate([x.state.conv[slot], x.qkv[request]])
    terms = [raw[i : i + tokens] * w.conv[:, i] for i in range(4)] + [0 if w.conv_bias is None else w.conv_bias]
    y, doubt = sum(terms) * sigmoid(sum(terms)), 12 * UNIT * sum(map(np.abs, terms))
    if round_conv:
        y, low, high = (a.astype(F32).astype(BF16).astype(np.float64) for a in (y, y - doubt, y + doubt))
        doubt = high - low
    (q, k, v), (dq, dk, dv) = (np.moveaxis(a.reshape(tokens, 3, heads, 128), 1, 0) for a in (y, doubt))
    (q, dq), (k, dk) = ((a / np.hypot(length(a), 1e-3), length(d) / length(a)) for a, d in ((q, dq), (k, dk)))
    z, rate, bound = x.gate[request] + w.dt_bias.reshape(heads, 128), np.exp(w.a_log)[:, None], x.options["lower_bound"]
    decay = np.exp(-rate * np.logaddexp(0, z) if bound is None else bound * sigmoid(rate * z))

    state, error, states, errors = x.state.recurrent[slot], 0, [], []
    for t, beta in enumerate(sigmoid(x.beta[request])):
        error = error + (STEP + 2 * dk[t]) * (length(state)[..., 0] + np.abs(v[t])) + dv[t]
        state, key = state * decay[t][:, None], k[t][:, None]
        state = state + (beta[:, None] * (v[t] - (state * key).sum(-1)))[..., None] * key
        states.append(state)
        errors.append(error)
    states, errors = np.array(states), np.array(errors)
    out = (states * q[:, :, None]).sum(-1) * 128**-0.5
    slack = (errors + (STEP + dq) * length(states)[..., 0]) * 128**-0.5
    if w.norm is not None:
        root = np.sqrt((out**2).mean(-1, keepdims=True) + 1e-5)
        factor = w.norm * sigmoid(x.options["norm_gate"][request]) / root
        out, slack = out * factor, (slack + np.abs(out) * (length(slack) / 128**0.5 / root + STEP)) * np.abs(factor)
    return (out, slack + 2.0**-8 * np.abs(out)), (states, errors)


def assert_near_float64(x, request, out, states, round_conv=True):
    """`states` are those after the request's first tokens."""
    (want, slack), (exact, errors) = in_float64(x, request, round_conv)
    assert (np.abs(out.astype(np.float64) - want) <= slack).all()
    exact, errors = exact[: len(states)], errors[: len(states)]
    stored = 2.0**-8 * length(exact)[..., 0] * (states.dtype == BF16)
    assert (length(states.astype(np.float64) - exact)[..., 0] <= errors + stored).all()
    if states.dtype == F32 and not round_conv:  # Roundings do not conspire, so on the whole a few units remain.
        assert np.linalg.norm(states - exact) < 16 * UNIT * np.linalg.norm(exact)


def on_device(x):
    return x.replace(**tensors(vars(x)))


def envelope(record, pitch):
    """A copy of pools `[layers, rows, ...]` in one buffer, in which a row holds every member's layers, then a gap."""
    members, tree = jax.tree.flatten(record)
    room, start, views = torch.full((members[0].shape[1], pitch), 0x5A, dtype=torch.uint8, device=DEVICE), 16, []
    for x in members:
        end = start + x[:, 0].nbytes
        views.append(room[:, start:end].view(x.dtype).unflatten(1, x[:, 0].shape).transpose(0, 1).copy_(x))
        start = (end + 31) & -16
    return room, tree.unflatten(views)
