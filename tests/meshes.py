"""The kernels on rows that are sharded over two devices, of which only this process's need exist."""

import jax
import numpy as np

import pallas_kernels as pk
from pallas_kernels import drop_in
from tests.support import ON_GPU, assert_same, problem, random_scores
from tests.test_transformations import AUTO, COLLECTIVE, EXPLICIT


def step(scores, q, weights, requests, lengths, cache, pages):
    picks = pk.select_dense(q, weights, cache, pk.PageTable(pages, 64, requests), lengths, k=20)
    return pk.top_k(scores, 40, lengths), drop_in.top_k(scores, 8)[1], picks.slots


def main():
    x = problem([300, 65, 7, 320], 320)
    by_row, whole = (
        (random_scores(0, 4, 3000, np.float32), x.q, x.weights, x.table.requests, x.lengths),
        (x.cache, x.table.pages),
    )
    want = jax.jit(step)(*by_row, *whole)
    for kind in AUTO, EXPLICIT:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("d",), axis_types=(kind,))
        given = [
            jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, spec), array.__getitem__)
            for group, spec in ((by_row, jax.P("d")), (whole, jax.P()))
            for array in group
        ]
        compiled = jax.jit(step).lower(*given).compile()
        assert ("mosaic_gpu" in compiled.as_text()) == ON_GPU and not COLLECTIVE.search(compiled.as_text())
        assert_same([y.addressable_data(0) for y in compiled(*given)], [y[:2] for y in want])
    print("no collectives")


if __name__ == "__main__":
    main()
