"""The cases of KDA verify, commit and decode."""

import copy
import dataclasses
import functools
from typing import Any

from bench import checks
from bench.kda import inputs as kda_inputs
from bench.kda import peers as kda_peers
from bench.kda.inputs import HEADS, LOWER_BOUND, Layer
from bench.task import Call, Case, Task
from pallas_kernels import bridge

_MATRIX = {"float32": 4 * 128 * 128, "bfloat16": 2 * 128 * 128}
_WINDOW, _TOKEN, _RING_TOKEN = 3 * 3 * 256, 5 * 256 + 2, 2 * 256 + 512 + 4
"""Bytes for one head: a conv window; a token's inputs and output; its entry in a ring."""
_WEIGHTS = 13 * 512
_COMMIT_LAYERS, _COMMIT_TOKENS = 2, 8


def verify(x: Layer, norm: bool = False, **options: Any) -> Any:
    weights = dataclasses.replace(x.weights, norm=x.norm) if norm else x.weights
    options |= dict(lower_bound=LOWER_BOUND, norm_gate=x.norm_gate if norm else None)
    return bridge.kda_verify(x.qkv, x.gate, x.beta, weights, x.state, x.slots, x.scratch, **options)


def _decode(x: Layer, norm: bool = False, **options: Any) -> Any:
    weights = dataclasses.replace(x.weights, norm=x.norm) if norm else x.weights
    options |= dict(lower_bound=LOWER_BOUND, norm_gate=x.norm_gate[:, 0] if norm else None)
    qkv, gate, beta = x.first_token
    return bridge.kda_decode(qkv, gate, beta, weights, x.state, x.slots, **options)


def _commit(x: Layer, **options: Any) -> Any:
    return bridge.kda_commit(x.state, x.scratch, x.slots, x.accepted, **options)


def _task(least_bytes: int, ours: Any, others: dict[str, Call]) -> Task:
    def check(x: Layer, name: str, got: Any) -> bool:
        want = ours(copy.deepcopy(x), implementation="xla", **({"norm": True} if "norm" in name else {}))
        return checks.close_in_norm(name, got, want)

    return Task(least_bytes, {"ours": ours} | others, check, updates=True)


def _verify(state: str, heads: int, tokens: int, batch: int, ring: bool) -> tuple[Any, Task]:
    others: dict[str, Call] = {
        "ours, with norm": functools.partial(verify, norm=True),
        "sglang, Triton": kda_peers.triton_verify,
    }
    if ring:
        others["ours, chunked"] = functools.partial(verify, chunked=True)
    if batch == 1 or not ring:
        others["sglang, fused Triton"] = kda_peers.fused_triton_verify
    if heads == HEADS:
        others["sglang, CuTe"] = kda_peers.cute_verify
    each = _MATRIX[state] + _WINDOW + tokens * (_TOKEN + _WINDOW + (_RING_TOKEN if ring else _MATRIX[state]))
    make = functools.partial(kda_inputs.layer, state, heads, tokens, batch, ring)
    return make, _task(heads * (batch * each + _WEIGHTS), verify, others)


def snapshots(state: str, tokens: int, batch: int, heads: int = HEADS) -> Case:
    make, task = _verify(state, heads, tokens, batch, ring=False)
    return make, {"kda snapshots": task}


def ring(state: str, tokens: int, batch: int) -> Case:
    make, task = _verify(state, HEADS, tokens, batch, ring=True)
    return make, {"kda ring": task}


def commit(scratch: str, state: str, batch: int) -> Case:
    """Every token is accepted, which is a ring's worst case."""
    is_ring = scratch == "ring"
    each = 2 * (_MATRIX[state] + _WINDOW) + is_ring * _COMMIT_TOKENS * _RING_TOKEN
    make = functools.partial(kda_inputs.layer, state, HEADS, _COMMIT_TOKENS, batch, is_ring, (_COMMIT_LAYERS,))
    return make, {"kda commit": _task(_COMMIT_LAYERS * batch * HEADS * each, _commit, {"sglang": kda_peers.commit})}


def decode(state: str, batch: int) -> Case:
    others: dict[str, Call] = {
        "ours, with norm": functools.partial(_decode, norm=True),
        "sglang, Triton": kda_peers.triton_decode,
    }
    if state == "float32":
        others["sglang, fused CUDA with norm"] = kda_peers.fused_decode
    least_bytes = HEADS * (batch * (2 * (_MATRIX[state] + _WINDOW) + _TOKEN) + _WEIGHTS)
    return functools.partial(kda_inputs.layer, state, HEADS, 1, batch), {
        "kda decode": _task(least_bytes, _decode, others)
    }
