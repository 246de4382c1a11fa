"""What the first release promised. Run in a checkout of it, this wrote `golden/released*`; the tests read them."""

import importlib
import inspect
import json
import pathlib
import re
import sys

import jax
import ml_dtypes
import numpy as np

import pallas_kernels as pk

MODULES = "pallas_kernels", "pallas_kernels.reference", "pallas_kernels.bridge", "pallas_kernels.bridge.sglang"


def parameters(function):
    return [
        [x.name, x.kind.name, None if x.default is x.empty else repr(x.default)]
        for x in inspect.signature(function).parameters.values()
    ]


def interface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        found |= {f"{module.__name__}:{name}": parameters(getattr(module, name)) for name in module.__all__}
    return found


def inputs():
    """Of few bits, so that they are the same under any NumPy."""

    def coarse(*shape, dtype=ml_dtypes.bfloat16, step=7919):
        count = np.arange(np.prod(shape), dtype=np.int64)
        return ((count * count * step + count) % 10007 % 17 / 8 - 1).reshape(shape).astype(dtype)

    f32, slots = dict(dtype=np.float32), np.int32([1, 0])
    weights = pk.KdaWeights(coarse(384, 4, **f32), coarse(1, **f32), coarse(128, **f32))
    tokens = dict(qkv=coarse(2, 2, 384), gate=coarse(2, 2, 1, 128), beta=coarse(2, 2, 1))
    table = pk.PageTable(np.int32([[2, 0, 1]]), 16)
    scoring = dict(q=coarse(1, 8, 128), weights=coarse(1, 8), table=table, lengths=np.int32([45]))
    return coarse(48, 128, step=31), scoring, tokens | dict(weights=weights, slots=slots, lower_bound=-5.0)


def write(ops, kind):
    """A cache, a state after one token, and scratch of that kind after verifying two more."""
    (keys, _, kda), bf16, zeros = inputs(), ml_dtypes.bfloat16, np.zeros
    cache = ops.store_fp4_keys(zeros((3, 68 * 16), np.uint8), keys, np.arange(48, dtype=np.int32)[::-1].copy())
    state = pk.KdaState(zeros((2, 1, 128, 128), np.float32 if kind == "snapshots" else bf16), zeros((2, 3, 384), bf16))
    state = ops.kda_decode(**kda | {x: kda[x][:, 1].copy() for x in ("qkv", "gate", "beta")}, state=state)[1]
    windows, vectors = zeros((2, 2, 3, 384), bf16), (2, 1, 2, 128)
    scratch = pk.KdaSnapshots(zeros((2, 2, 1, 128, 128), np.float32), windows)
    if kind == "ring":
        scratch = pk.KdaRing(
            *zeros((2, *vectors), bf16), zeros(vectors, np.float32), zeros(vectors[:3], np.float32), windows
        )
    return cache, state, ops.kda_verify(**kda, state=state, scratch=scratch)[1]


def read(ops, cache, state, scratch):
    _, scoring, kda = inputs()
    committed = ops.kda_commit(state, scratch, kda["slots"], np.int32([2, 1]))
    return ops.fp4_scores(cache=cache, **scoring), ops.kda_verify(**kda, state=committed, scratch=scratch)[0]


if __name__ == "__main__":
    folder, stored = pathlib.Path(sys.argv[1]), {}
    for kind in ("snapshots", "ring"):
        pools = write(pk, kind)
        for i, x in enumerate(map(np.asarray, jax.tree.leaves((pools, read(pk, *pools))))):
            stored |= {f"{kind}{i}__bf16": x.view(np.uint16)} if x.dtype == ml_dtypes.bfloat16 else {f"{kind}{i}": x}
    np.savez_compressed(folder / "released_pools.npz", **stored)
    lines = [f"{json.dumps(name)}: {json.dumps(x)}" for name, x in interface().items()]
    (folder / "released_names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    page = re.findall(r"```python\n(.*?)```", pathlib.Path("docs/adding-an-op.md").read_text(), re.DOTALL)
    (folder / "released_adding_an_op.txt").write_text("\n".join(page))
