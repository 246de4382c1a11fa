import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.support import (
    BF16,
    BOTH,
    INT_MAX,
    ON_GPU,
    REFERENCE,
    Ops,
    assert_same,
    golden,
    ints,
    padded,
    random_scores,
    recording_kernels,
    stable_top_k,
)


def ramp(n):
    return (2048 * (0.25 + np.arange(n) / (n - 1))).astype(np.float32)


def check(ops, scores, k, lengths=None, starts=None):
    assert_same(ops.top_k(scores, k, lengths, starts=starts), stable_top_k(scores, k, lengths, starts))


@pytest.mark.parametrize(
    ("rows", "width", "k", "dtype"),
    [
        (9, 1, 3, np.float32),
        (9, 777, 1, np.float16),
        (8, 3001, 193, BF16),
        (8, 16384, 4096, np.float32),
        (2, 40003, 512, np.float32),
        (2, 100000, 2048, BF16),
        (9, 70001, 64, np.float16),
    ],
)
@given(data=st.data(), seed=st.integers(0, 10**6))
def test_matches_the_reference_and_a_stable_sort(ops, rows, width, k, dtype, data, seed):
    scores = random_scores(seed, rows, width, dtype)
    edges = st.sampled_from([-(2**31), -1, 0, 1, k - 1, k, k + 1, width, INT_MAX])
    lengths = ints(*[data.draw(st.integers(0, width) | st.just(width) | edges) for _ in range(rows)])
    starts = ints(*[data.draw(st.integers(-1, 9) | st.integers(0, width + 1)) for _ in range(rows)])
    got = ops.top_k(scores, k, lengths, starts=starts, return_values=True)
    assert_same(got[1], stable_top_k(scores, k, lengths, starts))
    assert_same(got, REFERENCE.top_k(scores, k, lengths, starts=starts, return_values=True))


@pytest.mark.parametrize("rows", [8, 200 if ON_GPU else 16])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_every_kind_of_row_at_full_length(torch_ops, rows, dtype):
    check(torch_ops, random_scores(0, rows, 140000, dtype), 512)


@pytest.mark.parametrize("k", [512, 2048])
def test_golden(ops, k):
    data = golden("publish")
    assert_same(ops.top_k(data["scores"], k, data["lens"]), data[f"top{k}"])


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("n", [32768, 32832, 65536])
def test_rising_falling_and_equal_rows_map_to_slots(torch_ops, rows, n):
    table = pk.PageTable(3 + np.arange(1024, dtype=np.int32)[None], 64, np.zeros(rows, np.int32))
    for row, first in ((ramp(n), n - 2048), (ramp(n)[::-1], 0), (np.full(n, 1024, np.float32), 0)):
        want = np.tile(np.arange(first, first + 2048, dtype=np.int32), (rows, 1))
        assert_same(torch_ops.top_k(np.tile(row, (rows, 1)), 2048, table=table), pk.Selection(want, want + 192))


def test_distinct_values_in_one_bin(torch_ops):
    crowd = (1 + np.arange(65536) * 2.0**-23).astype(np.float32)
    got = torch_ops.top_k(crowd[None], 2048)
    assert_same(got, np.arange(63488, 65536, dtype=np.int32)[None])
    check(torch_ops, np.stack([crowd[::-1], np.random.default_rng(0).permutation(crowd)]), 2048)


def test_crowds_round_each_internal_size_with_the_winners_last(torch_ops):
    sizes = [size + step for size in (32, 1024, 2048, 8192, 16384) for step in (-1, 0, 1)]
    scores = np.full((len(sizes), 32768), 0.5, np.float32)
    for row, size in zip(scores, sizes, strict=True):
        row[-size:] = 1 + np.arange(size) * 2.0**-23
    check(torch_ops, scores, 20)
    check(torch_ops, scores, 2048)


@pytest.mark.parametrize(("rows", "bits"), [(1, 20), (16, 20), (2, 19), (8, 17), (40, 17), (70, 16)])
def test_lengths_at_every_path_boundary_with_poison_outside(torch_ops, rows, bits):
    k, width = 512, 2**bits + 11
    lengths = [0, 1, k - 1, k, k + 1, 2**bits] + [2**e + step for e in range(12, bits - 1) for step in (-4, -3, -2)]
    scores = np.random.default_rng(0).normal(size=width).astype(np.float32)
    for batch in np.resize(ints(*lengths), (-(-len(lengths) // rows), rows)):
        poisoned = np.tile(np.resize(np.float32([np.inf, np.nan]), width), (rows, 1))
        for row, length in zip(poisoned, batch, strict=True):
            row[3 : 3 + length] = scores[:length]
        check(torch_ops, poisoned, k, batch, np.full(rows, 3, np.int32))


def test_widest_row_and_largest_k(torch_ops):
    check(torch_ops, random_scores(0, 1, 2**21, np.float32), 4096)


def test_many_rows(torch_ops):
    scores = np.random.default_rng(0).integers(0, 50, (100000 if ON_GPU else 700, 37)).astype(np.float32)
    assert_same(torch_ops.top_k(scores, 5), np.sort(np.argsort(-scores, kind="stable")[:, :5]).astype(np.int32))


def test_long_ordinary_rows(torch_ops):
    check(torch_ops, np.random.default_rng(0).normal(size=(64 if ON_GPU else 9, 262144)).astype(np.float32), 2048)


@pytest.mark.parametrize("period", [8, 32, 33, 512])
def test_large_values_only_at_or_only_between_regular_columns(torch_ops, period):
    scores = np.random.default_rng(0).random((2, 131072), np.float32)
    regular = np.arange(131072) % period == 0
    check(torch_ops, scores + 1000 * np.stack([regular, ~regular]).astype(np.float32), 512)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
def test_a_cluster_recovers_from_a_misleading_sample(torch_ops, dtype):
    """The sample is spread evenly, from the second octet on. The best scores lie where it is not, or only there."""
    scores = np.random.default_rng(0).random((6, 20000), np.float32)
    scores[0, 100:400] *= 5000  # More than k lie above the guess.
    scores[1, 100:150] *= 5000
    scores[2, 8] = 60000
    scores[3:, :100], scores[3:, 400:] = np.float32([[0], [-np.inf], [np.inf]]), np.float32([[0], [-np.inf], [np.nan]])
    check(torch_ops, scores.astype(dtype), 200)


@pytest.mark.parametrize("width", [2**18, 2**19])
def test_a_few_long_rows_among_many_short_ones(torch_ops, width):
    rows = 200 if ON_GPU else 40
    lengths = np.random.default_rng(0).integers(0, 5000, rows, np.int32)
    lengths[[3, 4, rows - 1]] = 70001, width, 40000
    scores = np.tile(np.random.default_rng(1).normal(size=width).astype(np.float32), (rows, 1))
    want = [stable_top_k(scores[:1, :length], 512)[0] for length in lengths]
    with recording_kernels() as seen:
        assert_same(torch_ops.top_k(scores, 512, lengths), np.stack(want))
    assert "segment_maxima" in {kernel.name for kernel in seen}


def test_short_rows(ops):
    got = ops.top_k(random_scores(0, 3, 64, np.float32), 2048, ints(1, 63, 64))
    assert_same(got, padded([range(1), range(63), range(64)], 2048))


def test_nan_ranks_with_negative_infinity(ops):
    assert_same(ops.top_k(np.float32([[np.nan, 3, -np.nan, 1, 2, np.nan]]), 4), ints([0, 1, 3, 4]))
    scores, numbers = np.full((1, 8192), np.nan, np.float32), np.arange(100, 8192, 850)
    scores[0, numbers] = -5
    nans = np.flatnonzero(np.isnan(scores))[:502]
    assert_same(ops.top_k(scores, 512), ints(sorted([*numbers, *nans])))
    junk = np.full((1, 512), 85, np.int32)
    assert_same(Ops("torch").top_k(scores, 512, out=junk), ints(sorted([*numbers, *nans])))


@pytest.mark.parametrize("rows", [1, 200 if ON_GPU else 16])
def test_a_real_negative_infinity_beats_padding_however_the_row_is_split(ops, rows):
    scores = np.full((rows, 65536), -np.inf, np.float32)
    scores[:, 39995:] = 1
    assert_same(ops.top_k(scores, 8, ints(*[40000] * rows)), ints(*[[0, 1, 2, *range(39995, 40000)]] * rows))


def test_zeros_tie_and_subnormals_do_not(ops):
    scores = np.float32([[-0.0, 0.0, -0.0, 0.0, -1, -1], [1e-45, 0, 3e-45, -1e-45, 1e-40, 0]])
    assert_same(ops.top_k(scores, 3), ints([0, 1, 2], [0, 2, 4]))


def test_ties_go_to_the_lower_index_every_time(torch_ops):
    scores = np.stack([np.ones(32768), np.arange(32768) % 3]).astype(np.float32)
    for _ in range(100 if ON_GPU else 1):
        assert_same(torch_ops.top_k(scores, 512), ints(range(512), range(2, 1536, 3)))


@pytest.mark.parametrize(
    "table",
    [
        pk.PageTable(ints([7, -1, 3, 2**30], [5, 4, 1, 0]), 24, ints(1, 0, 2)),
        pk.TokenTable(np.arange(-9, 3 * 161 - 9, dtype=np.int32).reshape(3, 161), ratio=2),
    ],
    ids=["pages", "tokens"],
)
def test_offsets_and_tables(ops, table):
    scores, options = random_scores(0, 3, 120, np.float32), dict(offsets=ints(0, 1000, -3), table=table)
    got = ops.top_k(scores, 50, ints(120, 90, 20), **options, return_values=True)
    assert_same(got, REFERENCE.top_k(scores, 50, ints(120, 90, 20), **options, return_values=True))
    assert_same(got[1].positions[2], padded([range(-3, 17)], 50)[0])


def test_no_rows(ops):
    assert ops.top_k(np.zeros((0, 10), np.float32), 4).shape == (0, 4)


@pytest.mark.usefixtures("kernels")
@BOTH
class TestTransformations:
    def test_vmap(self, implementation):
        scores, lengths = random_scores(0, 24, 300, np.float32).reshape(2, 3, 4, 300), ints(300, 5, 77, 0)
        one = lambda x: pk.top_k(x, 9, lengths, implementation=implementation)  # noqa: E731
        want = stable_top_k(scores.reshape(24, 300), 9, np.tile(lengths, 6)).reshape(2, 3, 4, 9)
        assert_same(jax.jit(jax.vmap(jax.vmap(one)))(scores), want)

    def test_vmap_over_tables(self, implementation):
        scores, pages = random_scores(0, 2, 64, np.float32), np.arange(24, dtype=np.int32).reshape(3, 2, 4)
        one = lambda x: pk.top_k(scores, 9, table=pk.PageTable(x, 16), implementation=implementation).slots  # noqa: E731
        assert_same(jax.vmap(one)(pages), np.stack([one(x) for x in pages]))

    def test_values_have_the_gradient_of_lax_top_k(self, implementation):
        scores = np.random.default_rng(0).normal(size=(2, 3, 100)).astype(np.float32)
        options = dict(starts=ints(10, 10, 10), offsets=ints(5, 6, 7), implementation=implementation)
        ours = lambda x: jnp.exp(pk.top_k(x, 7, **options, return_values=True)[0]).sum()  # noqa: E731
        theirs = lambda x: jnp.exp(jax.lax.top_k(x[:, 10:], 7)[0]).sum()  # noqa: E731
        assert_same(jax.jit(jax.vmap(jax.grad(ours)))(scores), jax.jit(jax.vmap(jax.grad(theirs)))(scores))

    def test_padding_has_no_gradient(self, implementation):
        values = lambda x: pk.top_k(x, 3, ints(2), return_values=True, implementation=implementation)[0]  # noqa: E731
        assert_same(jax.jvp(values, (jnp.ones((1, 4)),), (jnp.ones((1, 4)),))[1], np.float32([[1, 1, 0]]))

    def test_shard_map(self, implementation):
        mesh, rows = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Auto,)), jax.P("d")

        def shard(x):
            picks = pk.top_k(x, 9, implementation=implementation)
            assert jax.typeof(picks).manual_axis_type.varying == {"d"}
            return picks

        scores = random_scores(0, 4, 300, np.float32)
        assert_same(
            jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=rows, out_specs=rows))(scores), stable_top_k(scores, 9)
        )


@given(st.integers(1, 70), st.sampled_from([3, 1000, 1025, 5000, 20001]), st.integers(0, 10**6))
def test_kernels_that_serve_any_shape_select_the_same(torch_ops, rows, width, seed):
    lengths, starts = np.random.default_rng(seed).integers(-1, [[width + 2], [9]], (2, rows), np.int32)
    with bridge.dispatch.coarsely():
        check(torch_ops, random_scores(seed, rows, width, np.float32), 64, lengths, starts)


@pytest.mark.parametrize("width", [9000, 40000] if ON_GPU else [9000])
def test_rows_that_queue_for_the_multiprocessors(torch_ops, width):
    rows = 1030 if ON_GPU else 130
    lengths, starts = np.random.default_rng(0).integers(0, [[width + 2], [9]], (2, rows), np.int32)
    check(torch_ops, random_scores(0, rows, width, np.float32), 512, lengths, starts)
