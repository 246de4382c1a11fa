"""A whole gated delta net layer in JAX, from hidden states: a prefill, a tree of drafts, and then a decode step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels.records import KdaScratch

HIDDEN, KEY_HEADS, HEADS, DIM, EPS = 256, 1, 2, 128, 1e-6
POOLS = pk.DeltaPools(HEADS, KEY_HEADS)
CHANNELS = POOLS.channels
BF16 = jnp.bfloat16

type State = pk.KdaState[jax.Array]
type Ring = KdaScratch[jax.Array]


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, BF16)


W_IN, W_OUT = normal(0, HIDDEN, CHANNELS + HEADS * (DIM + 2)) / 16, normal(1, HEADS * DIM, HIDDEN) / 16
CONV, A_LOG, DT_BIAS, NORM = normal(2, CHANNELS, 4) / 2, jnp.zeros(HEADS), jnp.full(HEADS, -3.0), jnp.ones(DIM)


def project(x: jax.Array) -> tuple[tuple[jax.Array, jax.Array, jax.Array], jax.Array]:
    """The three inputs of the delta rule, and the output's gate."""
    qkv, z, a, b = jnp.split(x @ W_IN, [CHANNELS, CHANNELS + HEADS * DIM, CHANNELS + HEADS * (DIM + 1)], -1)
    return (qkv, a, b), z.reshape(*a.shape, DIM)


def project_back(out: jax.Array) -> jax.Array:
    return out.reshape(*out.shape[:-2], -1).astype(BF16) @ W_OUT


@functools.partial(jax.jit, donate_argnames="state")
def prefill(x: jax.Array, state: State, slots: jax.Array, row_starts: jax.Array) -> tuple[jax.Array, State]:
    """Prefill leaves the norm to XLA."""
    inputs, z = project(x)
    out, state = pk.gdn_prefill(*inputs, pk.KdaWeights(CONV, A_LOG, DT_BIAS), state, slots, row_starts)
    out = out.astype(jnp.float32)
    return project_back(out * jax.lax.rsqrt((out * out).mean(-1, keepdims=True) + EPS) * NORM * jax.nn.silu(z)), state


@functools.partial(jax.jit, donate_argnames="ring")
def verify(x: jax.Array, state: State, slots: jax.Array, ring: Ring, parents: jax.Array) -> tuple[jax.Array, Ring]:
    inputs, z = project(x)
    weights = pk.KdaWeights(CONV, A_LOG, DT_BIAS, norm=NORM)
    out, ring = pk.gdn_verify(*inputs, weights, state, slots, ring, parents=parents, norm_gate=z, norm_eps=EPS)
    return project_back(out), ring


@functools.partial(jax.jit, donate_argnames="state")
def decode(x: jax.Array, state: State, slots: jax.Array) -> tuple[jax.Array, State]:
    inputs, z = project(x)
    weights = pk.KdaWeights(CONV, A_LOG, DT_BIAS, norm=NORM)
    out, state = pk.gdn_decode(*inputs, weights, state, slots, norm_gate=z, norm_eps=EPS)
    return project_back(out), state


commit: Any = jax.jit(pk.kda_commit, donate_argnames="state")


def main() -> None:
    slots = jnp.array([2, 0])
    prompts = normal(3, 100, HIDDEN)
    drafts = normal(4, 2, 4, HIDDEN)
    last = normal(5, 2, HIDDEN)
    _, state = prefill(prompts, POOLS.state(3), slots, jnp.array([0, 70, 100]))

    # Nodes 1 and 2 are guesses after the root, and node 3 follows node 1. The second request accepts 0, 1 and 3.
    parents, last_nodes = jnp.array([[-1, 0, 0, 1]] * 2), jnp.array([2, 3])
    _, ring = verify(drafts, state, slots, POOLS.ring(3, 4), parents)
    state = commit(state, ring, slots, last_nodes + 1, parents=parents)
    out, state = decode(last, state, slots)

    # One prefill of all that the second request has kept ends in the same output.
    whole = jnp.concatenate([prompts[70:], drafts[1, jnp.array([0, 1, 3])], last[1:]])
    again = prefill(whole, POOLS.state(1), jnp.array([0]), jnp.array([0, len(whole)]))[0][-1].astype(jnp.float32)
    difference = jnp.linalg.norm(out[1] - again) / jnp.linalg.norm(again)
    assert difference < 0.02
    print(f"After a prefill, a tree and a step, the output is within {difference:.1%} of one prefill's.")


if __name__ == "__main__":
    main()
