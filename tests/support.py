"""Inputs, oracles and front ends for the tests. Tests hold NumPy arrays."""

import contextlib
import dataclasses
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import pallas_kernels as pk
from pallas_kernels import bridge
from pallas_kernels.gpu.devices import Device
from pallas_kernels.op import OPS

ROOT = pathlib.Path(__file__).parent.parent
CHILD_PATH = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
ON_GPU = pk.default_implementation()[0] == "pallas"
DEVICE = "cuda" if ON_GPU else "cpu"
SMALL_GPU = Device("a small Hopper", (9, 0), 16)
TINY_GPU = Device("a tiny Hopper", (9, 0), 2)
"""For kernels in tiles, in whose interpreter every CTA takes long."""
SMALL_SLAB = 64
"""Rows, for the interpreter, in which a slab's idle CTAs are slow."""
BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
_AS_BITS = {torch.bfloat16: BF16, torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}
INT_MAX = 2**31 - 1
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute")
BOTH = pytest.mark.parametrize("implementation", ["pallas", "xla"])


def assert_bar_ends_full(printed, total):
    last_frame = printed.rpartition("\r")[2]
    assert f"| {total}/{total} [" in last_frame and last_frame.endswith("\n")


def has_kernels(name, architecture):
    """`architecture` is that of `--arch`, or None for the host's own."""
    return not OPS[name].architectures or architecture in (None, *OPS[name].architectures)


def map_arrays(function, tree, kind=np.ndarray):
    return jax.tree.map(lambda x: function(x) if isinstance(x, kind) else x, tree)


def tensors(tree, device=DEVICE):
    def convert(x):
        if x.dtype in _AS_BITS.values():
            x = torch.from_numpy(x.view(f"i{x.itemsize}").copy()).view(getattr(torch, x.dtype.name))
        else:
            x = torch.tensor(x)
        return x.to(device, copy=True)

    return map_arrays(convert, tree)


def arrays(tree):
    def convert(x):
        if x.dtype not in _AS_BITS:
            return x.cpu().numpy()
        return x.cpu().view(torch.int16 if x.itemsize == 2 else torch.int8).numpy().view(_AS_BITS[x.dtype])

    return map_arrays(np.asarray, map_arrays(convert, tree, torch.Tensor), jax.Array)


@dataclasses.dataclass
class Ops:
    """The public functions of one framework and implementation, from NumPy to NumPy."""

    framework: str
    implementation: str = "pallas"

    def __getattr__(self, name):
        def call(*args, **kwargs):
            if self.framework == "torch":
                args, kwargs = tensors((args, kwargs))
            module = bridge if self.framework == "torch" else pk
            return arrays(getattr(module, name)(*args, **kwargs, implementation=self.implementation))

        return call if name in pk.__all__ else object.__getattribute__(self, name)


REFERENCE = Ops("jax", "xla")


def assert_same(got, want):
    """Same structure, dtypes, shapes and values; NaN equals NaN."""
    got, want = arrays((got, want))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a.astype(np.float64), b.astype(np.float64), strict=True)


def ints(*values):
    return np.array(values, np.int32)


def padded(rows, k):
    return np.array([[*row, *[-1] * (k - len(row))] for row in rows], np.int32).reshape(len(rows), k)


def stable_top_k(scores, k, lengths=None, starts=None, order="index"):
    """The first k of a stable descending sort."""
    rows = []
    for i, row in enumerate(scores):
        row = row[0 if starts is None else max(starts[i], 0) :][: None if lengths is None else max(lengths[i], 0)]
        row = np.where(np.isnan(row), -np.inf, row.astype(np.float64))
        best = np.argsort(-row, kind="stable")[:k]
        rows.append(np.sort(best) if order == "index" else best)
    return padded(rows, k)


def golden(name):
    with np.load(ROOT / "tests" / "golden" / f"{name}.npz") as file:
        parts = {key: key.partition("__") for key in file}
        dtypes = {"bf16": BF16, "e4m3": E4M3}
        return {name: file[key].view(dtypes[kind]) if kind else file[key] for key, (name, _, kind) in parts.items()}


class Arguments:
    """For a dataclass of an op's leading arguments, in order."""

    def __iter__(self):
        return iter(vars(self).values())

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass
class Problem(Arguments):
    """Scoring inputs on a coarse grid, so that every order of summation gives the same bits, and ties abound."""

    q: np.ndarray
    weights: np.ndarray
    cache: np.ndarray
    table: pk.PageTable | pk.TokenTable
    lengths: np.ndarray


def random_table(rng, rows, capacity, slots, table_page, ratio=1, lines=3, damage=0.0):
    """A token table if `table_page` is None. `damage` is the share of entries that point outside the slots."""
    requests = rng.integers(0, lines, rows)
    if table_page is None:
        width, limit = capacity * ratio, slots * ratio
    else:
        width, limit = -(-capacity // table_page), slots // table_page
    entries = rng.integers(0, limit, (lines, width), np.int32)
    bad = rng.choice(ints(-1, -(2**31), limit + 1, 2**26, INT_MAX), entries.shape)
    entries = np.where(rng.random(entries.shape) < damage, bad, entries)
    if table_page is None:
        return pk.TokenTable(entries, requests, ratio)
    return pk.PageTable(entries, table_page, requests, ratio)


def problem(lengths, capacity, *, seed=0, heads=32, page=64, table_page=64, ratio=1, pages=40, lines=3, damage=0.0):
    rng, rows = np.random.default_rng(seed), len(lengths)
    cache = rng.integers(0, 256, (pages, 68 * page), np.uint8)
    cache[:, 64 * page :] = rng.choice([125, 126, 127, 128, 129], (pages, 4 * page), p=[0.3, 0.3, 0.3, 0.098, 0.002])
    table = random_table(rng, rows, capacity, pages * page, table_page, ratio, lines, damage)
    q, weights = ((rng.integers(-8, 9, shape) / 8).astype(BF16) for shape in ((rows, heads, 128), (rows, heads)))
    return Problem(q, weights, cache, table, ints(*lengths))


def candidate_lists(seed, rows, count, capacity):
    """Distinct ids in no order, with both kinds of padding among them and some ids past the capacity."""
    rng = np.random.default_rng(seed)
    ids = np.stack([rng.permutation(max(capacity // 8 + 5, count))[:count] for _ in range(rows)])
    return np.where(rng.random(ids.shape) < 0.1, rng.choice([-1, INT_MAX], ids.shape), ids).astype(np.int32)


SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, 3e-45, 6e-8, 65504, 1e5, 3e38, -3e38, 1, -1]
KINDS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "negative": lambda rng, shape: -np.exp(4 * rng.normal(size=shape)),
    "low contrast": lambda rng, shape: 1 + 0.001 * rng.normal(size=shape),
    "few values": lambda rng, shape: rng.integers(-2, 2, shape) / 10,
    "rising": lambda rng, shape: np.broadcast_to(np.linspace(-1, 1, shape[1]), shape),
    "special": lambda rng, shape: rng.choice(SPECIAL, shape),
    "masked": lambda rng, shape: np.where(rng.random(shape) < 0.99, -np.inf, rng.normal(size=shape)),
    "outliers": lambda rng, shape: np.where(rng.random(shape) < 0.001, np.inf, rng.normal(size=shape)),
}


def random_scores(seed, rows, width, dtype):
    """Each row is of another kind."""
    rng, kinds = np.random.default_rng(seed), list(KINDS.values())
    with np.errstate(all="ignore"):
        return np.concatenate([kinds[(seed + i) % len(kinds)](rng, (1, width)) for i in range(rows)]).astype(dtype)


def vectors(seed, *leading, dtype=BF16, spread=25):
    rng = np.random.default_rng(seed)
    scales = 2.0 ** rng.integers(-spread, spread + 1, (*leading, 4, 1))
    return (rng.normal(size=(*leading, 4, 32)) * scales).reshape(*leading, 128).astype(dtype)


def few_bit_rope(seed, tokens, ratio=1):
    """Angles of few bits, so that no product rounds, and fusing one with its sum changes nothing."""
    rng = np.random.default_rng(seed)
    table = (rng.integers(-256, 257, (50, 64)) / 256).astype(np.float32)
    return pk.Rope(table, rng.choice(ints(*range(-2, 53), INT_MAX), tokens), ratio)


@contextlib.contextmanager
def recording_kernels():
    """Forgets the bridge's plans, and gives the set of kernels in those that are made from now on."""
    seen, make = set(), bridge.direct.Plan.__init__

    def note(plan, *arguments):
        make(plan, *arguments)
        seen.update(step.kernel for step in plan.steps)

    bridge.plans.sites.clear()
    with mock.patch.object(bridge.direct.Plan, "__init__", note):
        yield seen


def run_python(*arguments, on_demand=True, **environment):
    """Runs a fresh interpreter, and returns what it printed. Unless `on_demand`, JAX may reserve most of the GPU."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON_CLIENT")}
    if on_demand:
        inherited["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    result = subprocess.run(
        [sys.executable, *arguments], env=inherited | CHILD_PATH | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr
