"""Calls of either family, and the recurrence in float64."""

import dataclasses

import jax
import numpy as np

import pallas_kernels as pk
from tests.kda.support import F32, sigmoid
from tests.support import BF16, ints, map_arrays

FAMILIES = "gdn", "kda"
PER_TOKEN = "qkv", "gate", "beta", "norm_gate"


@dataclasses.dataclass
class Layer:
    """Its pools and scratch are full of noise, which does not depend on their types or their order."""

    family: str
    heads: tuple[int, int] = (1, 2)
    """Of q and k, and of v. KDA has as many of both as of v."""
    dtype: type = F32
    activations: type = BF16
    channels_first: bool = False
    norm: bool = False
    bias: bool = False
    bound: float | None = None
    pool: int = 5
    seed: int = 0

    def __post_init__(self):
        self.rng, self.values = np.random.default_rng(self.seed), self.heads[1]
        self.keys, self.each = (self.values, (128,)) if self.family == "kda" else (self.heads[0], ())
        self.channels = (2 * self.keys + self.values) * 128
        kind = F32 if self.family == "kda" else BF16
        self.weights = pk.KdaWeights(
            self.normal(kind, self.channels, 4, scale=0.5),
            self.normal(F32, self.values),
            self.normal(kind, self.values, *self.each, mean=-3).ravel(),
            self.normal(kind, self.channels) if self.bias else None,
            self.normal(kind, 128) if self.norm else None,
        )

    def normal(self, dtype, *shape, scale=1.0, mean=0.0):
        return (self.rng.standard_normal(shape, F32) * F32(scale) + F32(mean)).astype(dtype)

    def windows(self, *lead, columns=3):
        x = self.normal(self.activations, *lead, columns, self.channels)
        return np.ascontiguousarray(x.mT) if self.channels_first else x

    def by_tap(self, conv):
        return conv.mT if self.channels_first else conv

    def state(self, columns=3):
        matrices = self.normal(BF16, self.pool, self.values, 128, 128, scale=0.1)
        return pk.KdaState(matrices.astype(self.dtype), self.windows(self.pool, columns=columns))

    def scratch(self, tokens, ring):
        windows, scalars = self.windows(self.pool, tokens), (self.pool, self.values, tokens)
        if not ring:
            return pk.KdaSnapshots(self.normal(self.dtype, self.pool, tokens, self.values, 128, 128), windows)
        k, v = (self.normal(self.activations, self.pool, heads, tokens, 128) for heads in (self.keys, self.values))
        return pk.KdaRing(k, v, -self.rng.random((*scalars, *self.each), F32), self.rng.random(scalars, F32), windows)

    def tokens(self, *lead):
        shapes = [self.channels], [self.values, *self.each], [self.values], [self.values, 128]
        names = PER_TOKEN[: 3 + self.norm]
        return {name: self.normal(self.activations, *lead, *shape) for name, shape in zip(names, shapes, strict=False)}

    def arguments(self, slots, *lead, columns=3):
        gate = dict(lower_bound=self.bound) if self.family == "kda" else {}
        return self.tokens(*lead) | dict(weights=self.weights, state=self.state(columns), slots=ints(*slots)) | gate

    def run(self, ops, phase, arguments, **changes):
        return getattr(ops, f"{self.family}_{phase}")(**arguments | changes)

    def in_float64(self, arguments, request):
        """The outputs before any norm, and the last state, for tokens `[T, ...]` that are all this request's."""
        x = map_arrays(lambda a: a if a.dtype == np.int32 else a.astype(np.float64), arguments)
        w, slot, count = x["weights"], x["slots"][request], len(x["qkv"])
        raw = np.concatenate([self.by_tap(x["state"].conv)[slot], x["qkv"]])
        conv = sum(raw[i : i + count] * w.conv[:, i] for i in range(4)) + (0 if w.conv_bias is None else w.conv_bias)
        conv = (conv * sigmoid(conv)).astype(self.activations).astype(np.float64).reshape(count, -1, 128)
        q, k, v = np.split(conv, [self.keys, 2 * self.keys], 1)
        z = x["gate"].reshape(count, self.values, -1) + w.dt_bias.reshape(self.values, -1)
        rate = np.exp(w.a_log)[:, None]
        log_decay = -rate * np.logaddexp(0, z) if self.bound is None else self.bound * sigmoid(rate * z)
        return recur(unit(q) * 128**-0.5, unit(k), v, log_decay, sigmoid(x["beta"]), x["state"].recurrent[slot])


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def recur(q, k, v, log_decay, beta, state):
    q, k = (x.repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    out = np.empty(v.shape)
    for t in range(len(v)):
        state = state * np.exp(log_decay[t])[:, None]
        state = state + (beta[t][:, None] * (v[t] - (state @ k[t][..., None])[..., 0]))[..., None] * k[t][:, None]
        out[t] = (state @ q[t][..., None])[..., 0]
    return out, state


def cut(arguments, *index):
    """With only some of the tokens."""
    return arguments | {name: np.ascontiguousarray(arguments[name][index]) for name in PER_TOKEN if name in arguments}


def error(got, want):
    """Relative, in the root mean square."""
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want.astype(np.float64))


def assert_as_chunks_allow(got, want, before):
    """Results of a prefill: within a few 16-bit roundings as a whole, and exact where nothing was to be computed."""
    (out, state), (want_out, want_state) = got, want
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert np.array_equal(state.conv, want_state.conv)
    for a, b, old in (out, want_out, 0), (state.recurrent, want_state.recurrent, before.recurrent):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        kept = (b == old).all((-1, -2))
        assert np.array_equal(a[kept], b[kept])
        assert kept.all() or (error(a[~kept], b[~kept]) < 2**-7 and np.abs(a - b).max() < 2**-5 * np.abs(b).max())


def random_parents(rng, requests, nodes):
    """Anything from a bush to nearly a chain."""
    reach = rng.choice([2, 4, nodes], (requests, 1))
    return (np.arange(nodes) - 1 - rng.integers(0, np.clip(np.arange(nodes), 1, reach))).astype(np.int32)


def path_to(parents, node):
    return [node] if node == 0 else [*path_to(parents, parents[node]), node]
