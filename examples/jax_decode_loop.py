"""A decode loop under `lax.scan`: each step stores one key for every request and layer, then selects among them all.

The cache is donated, so every step updates it in place. Each query is a copy of the request's first key.
"""

import functools

import jax
import jax.numpy as jnp

import pallas_kernels as pk

LAYERS, REQUESTS, STEPS, PAGE, HEADS, K = 2, 3, 48, 16, 8, 4
TABLE = pk.PageTable(jnp.arange(REQUESTS * STEPS // PAGE).reshape(-1, REQUESTS).T, PAGE)


@functools.partial(jax.jit, donate_argnums=0)
def decode(cache: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`keys` is `[steps, layers, requests, 128]`. Returns the cache, and each step's and layer's chosen positions."""
    weights = jnp.ones((REQUESTS, HEADS), jnp.bfloat16)

    def step(cache: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        slots, chosen = TABLE.pages[:, position // PAGE] * PAGE + position % PAGE, []
        for layer in range(LAYERS):
            cache = pk.store_fp4_keys(cache, keys[position, layer], slots, layer=layer)
            q = jnp.repeat(keys[0, layer][:, None], HEADS, 1)
            lengths = jnp.full(REQUESTS, position + 1)
            chosen.append(pk.select_dense(q, weights, cache, TABLE, lengths, k=K, layer=layer).positions)
        return cache, jnp.stack(chosen)

    return jax.lax.scan(step, cache, jnp.arange(STEPS))


def main() -> None:
    cache = jnp.zeros((LAYERS, TABLE.pages.size, 68 * PAGE), jnp.uint8)
    keys = jax.random.normal(jax.random.key(0), (STEPS, LAYERS, REQUESTS, 128), jnp.bfloat16)
    address = cache.unsafe_buffer_pointer()
    cache, chosen = decode(cache, keys)
    assert cache.unsafe_buffer_pointer() == address, "the cache was copied"
    assert (chosen[..., 0] == 0).all(), "a query missed its own key"
    assert (chosen.max(-1) <= jnp.arange(STEPS)[:, None, None]).all(), "a step saw the future"
    print(f"{STEPS} steps with {pk.default_implementation()[0]}; the last chose {chosen[-1, -1].tolist()}")


if __name__ == "__main__":
    main()
