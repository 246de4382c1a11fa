"""The smallest useful kernel in tiles, from which `docs/adding-an-op.md` teaches. It is no part of the interface.

`page_scores` gives every key of a row's pages the score `sum over heads of relu(q . key)`. A CTA is one warpgroup, and
takes a row. While the tensor cores multiply one page with the query, TMA is copying the next.

Shared memory:
    query    256 bytes a head
    keys     two stages of a page each, 32 KiB

It is bound by the latency of its copies: with one CTA a row and two pages in flight, only a large batch fills the GPU.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import checks, dispatch
from pallas_kernels.gpu import lanes, tiles
from pallas_kernels.gpu.buffer import Buffer, Size, elementwise
from pallas_kernels.gpu.launcher import Launcher, bind
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.op import Empty, Implementation, Op, arguments

PAGE, DIM, MAX_HEADS = 64, 128, 128
_STAGES, _TILE = 2, (8, 64)
"""The tile is that of `tiles.operand`, the layout in which the tensor cores read."""


def reference_scores(q: jax.Array, keys: jax.Array, pages: jax.Array) -> jax.Array:
    exists = (pages >= 0) & (pages < len(keys))
    products = jnp.einsum("rhd,rpkd->rpkh", q, keys[jnp.where(exists, pages, 0)], preferred_element_type=jnp.float32)
    return jnp.where(exists[..., None], jnp.maximum(products, 0).sum(-1), -jnp.inf)


def score_pages(
    warpgroup: tiles.Warpgroup, *, q: jax.Ref, keys: jax.Ref, held: Value, pages: Global, out: jax.Ref
) -> None:
    """`held` is the number of pages in `keys`, which a ref does not know."""
    row, shared, count, heads = warpgroup.cta, warpgroup.shared, pages.shape[1], q.shape[1]

    def start_copy(i: Value) -> None:
        """A page that does not exist is replaced by page 0, so that every barrier is still reached."""

        @pl.when(i < count)
        def _() -> None:
            page, stage = pages.integer(row, i), i % _STAGES
            source = keys.at[lanes.pick(lanes.below(page, held), page, 0)]
            plgpu.copy_gmem_to_smem(source, shared.keys.at[stage], shared.keys_arrived.at[stage])

    warpgroup.await_previous_kernel()
    plgpu.copy_gmem_to_smem(q.at[row], shared.query, shared.query_arrived)
    for i in range(_STAGES):
        start_copy(i)
    plgpu.barrier_wait(shared.query_arrived)

    @lanes.for_each(0, count)
    def _(i: Value) -> None:
        stage = i % _STAGES
        plgpu.barrier_wait(shared.keys_arrived.at[stage])

        def multiply(accumulator: Any) -> tuple[jax.Array, Value]:
            plgpu.wgmma(accumulator, shared.keys.at[stage], shared.query.T)
            exists = lanes.below(pages.integer(row, i), held)  # The product is under way meanwhile.
            return accumulator[...], exists  # Reading the accumulator waits for it.

        products, exists = pl.run_scoped(multiply, plgpu.ACC((PAGE, heads), jnp.float32))
        start_copy(i + _STAGES)  # The stage has been read.
        out[row, i] = jnp.where(exists, jnp.maximum(products, 0).sum(1), -jnp.inf)


@arguments
class PageScores[A]:
    q: A
    keys: A
    pages: A


def _check(call: PageScores[Buffer], out: Buffer | None) -> None:
    rows, heads, _ = checks.array("q", call.q, ["bfloat16"], "rows", "heads", DIM).shape
    if heads % 8 or not 0 < heads <= MAX_HEADS:
        raise ValueError(f"q must have a multiple of 8 heads, up to {MAX_HEADS}, got {heads}")
    if not checks.array("keys", call.keys, ["bfloat16"], "pages", PAGE, DIM).shape[0]:
        raise ValueError("keys must hold at least one page, got none")
    _, count = checks.array("pages", call.pages, checks.INDEX, rows, "pages").shape
    checks.output("out", out, "float32", rows, count, PAGE, exact=True)


def _results(empty: Empty, call: PageScores[Buffer]) -> Buffer:
    return empty((*call.pages.shape, PAGE), "float32")


def _launch(launcher: Launcher, call: PageScores[Buffer], out: Buffer) -> None:
    if not all(out.shape):
        return
    checks.tileable("q", call.q, _TILE)
    checks.tileable("keys", call.keys, _TILE)
    checks.tileable("out", out)
    shared = dict(
        query=tiles.operand((int(call.q.shape[1]), DIM), jnp.bfloat16),
        keys=tiles.operand((_STAGES, PAGE, DIM), jnp.bfloat16),
        query_arrived=plgpu.Barrier(),
        keys_arrived=plgpu.Barrier(num_barriers=_STAGES),
    )
    q, keys, held = tiles.ref(call.q), tiles.ref(call.keys), Size(call.keys.shape[0])
    kernel = bind(score_pages, q=q, keys=keys, held=held, pages=elementwise(call.pages), out=tiles.ref(out))
    launcher.in_tiles(kernel, shared, grid=out.shape[0], writes=[out])


PAGE_SCORES: Op[PageScores] = Op.of(
    "page_scores", PageScores, _check, _results, _launch, reference_scores, architectures=("sm90",)
)


def page_scores(q: jax.Array, keys: jax.Array, pages: jax.Array, *, implementation: Implementation = None) -> jax.Array:
    """float32 `[rows, n, 64]`, from bfloat16 `q` `[rows, heads, 128]` and `keys` `[held, 64, 128]`.

    `pages` `[rows, n]` lists each row's pages. One that `keys` does not hold scores -inf.
    """
    return dispatch.run(PAGE_SCORES, PageScores(q, keys, pages), implementation)
