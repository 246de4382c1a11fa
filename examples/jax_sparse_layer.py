"""A whole sparse-attention layer in JAX, from hidden states: write the keys, select, and attend.

Two requests have a prefill, and then decode under `lax.scan`. The layer is DeepSeek-V3.2's, less its norms and RoPE.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

import pallas_kernels as pk

HIDDEN, HEADS, INDEX_HEADS, K, PAGE = 256, 4, 8, 64, 64
PROMPT, STEPS = 150, 10
PAGES = jnp.array([[4, 0, 3], [1, 5, 2]])
"""Each request's."""
WIDTHS = dict(q=HEADS * 576, latent=576, index_q=INDEX_HEADS * 128, index_weights=INDEX_HEADS, index_key=128)


class Caches(NamedTuple):
    latents: jax.Array
    index_keys: pk.Fp8Cache[jax.Array] | pk.Keys[jax.Array]


def new_caches() -> Caches:
    index_keys = pk.Fp8Cache(jnp.zeros((PAGES.size, 132 * PAGE), jnp.uint8))
    return Caches(jnp.zeros((PAGES.size * PAGE, 576), jnp.bfloat16), index_keys)


def normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


W_IN = {name: normal(i, HIDDEN, width) / 16 for i, (name, width) in enumerate(WIDTHS.items())}
W_OUT = normal(9, HEADS * 512, HIDDEN) / 16


def layer(caches: Caches, x: jax.Array, first: jax.Array | int) -> tuple[Caches, jax.Array]:
    """`x` is `[requests, tokens, hidden]`, from position `first` on."""
    requests, tokens, _ = x.shape
    lines, places = jnp.divmod(jnp.arange(requests * tokens), tokens)
    new = {name: x.reshape(-1, HIDDEN) @ w for name, w in W_IN.items()}
    positions = first + places
    slots = PAGES[lines, positions // PAGE] * PAGE + positions % PAGE

    latents = caches.latents.at[slots].set(new["latent"])
    index_keys = pk.store_fp8_keys(caches.index_keys, new["index_key"], slots)

    index_q = new["index_q"].reshape(-1, INDEX_HEADS, 128)
    index_q, weights = pk.prepare_fp8_queries(index_q, new["index_weights"], weight_scale=128**-0.5)
    table = pk.PageTable(PAGES, PAGE, lines)
    selection = pk.select_dense(index_q, weights, index_keys, table, positions + 1, k=K, rows_per_request=tokens)

    attended = pk.sparse_attention(new["q"].reshape(-1, HEADS, 576), latents, selection.slots, scale=576**-0.5)
    return Caches(latents, index_keys), attended.reshape(requests, tokens, -1) @ W_OUT


@functools.partial(jax.jit, donate_argnames="caches")
def prefill(caches: Caches, x: jax.Array) -> tuple[Caches, jax.Array]:
    return layer(caches, x, 0)


@functools.partial(jax.jit, donate_argnames="caches")
def decode(caches: Caches, x: jax.Array, first: int) -> tuple[Caches, jax.Array]:
    """A step for each of the tokens of `x`."""
    steps = x.swapaxes(0, 1)[:, :, None], first + jnp.arange(x.shape[1])
    caches, out = jax.lax.scan(lambda caches, step: layer(caches, *step), caches, steps)
    return caches, out[:, :, 0].swapaxes(0, 1)


def main() -> None:
    x = normal(10, len(PAGES), PROMPT + STEPS, HIDDEN)
    caches, _ = prefill(new_caches(), x[:, :PROMPT])
    _, out = decode(caches, x[:, PROMPT:], PROMPT)

    # One prefill of everything ends in the same outputs, unless XLA's projections round in other places.
    again = prefill(new_caches(), x)[1][:, PROMPT:].astype(jnp.float32)
    difference = jnp.median(jnp.linalg.norm(out - again, axis=-1) / jnp.linalg.norm(again, axis=-1))
    assert difference < 0.02
    print(f"After a prefill and {STEPS} steps, a typical output is within {difference:.1%} of one prefill's.")


if __name__ == "__main__":
    main()
