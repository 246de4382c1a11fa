"""DeepGEMM's two functions: against their definition anywhere, and against DeepGEMM on a GPU."""

import numpy as np
import pytest
import torch

from bench import peers
from pallas_kernels.bridge import drop_in
from tests.fp8.support import as_pages, random_keys
from tests.support import DEVICE, E4M3, ON_GPU, assert_same, ints, tensors

pytestmark = pytest.mark.usefixtures("tiles")
NEEDS_DEEP_GEMM = pytest.mark.skipif(not (ON_GPU and peers.can_run("DeepGEMM")), reason="needs DeepGEMM and a GPU")


def queries(rng, rows, heads):
    return random_keys(rng, rows, heads)[0], (rng.integers(-8, 9, (rows, heads)) / 8).astype(np.float32)


def logits(q, weights, keys, scales):
    return scales * np.einsum("rh,rhk->rk", weights, (q.astype("f4") @ keys.astype("f4").T).clip(0))


@pytest.mark.parametrize(("heads", "each", "lengths"), [(32, 2, [100, 7]), (72, 1, [[128], [0]])])
def test_paged_logits(heads, each, lengths):
    """The kernels take at most 64 heads, so the second is torch's."""
    rng, pages = np.random.default_rng(0), ints([2, 0], [1, 3])
    (q, weights), keys = queries(rng, 2 * each, heads), random_keys(rng, 256)
    given = q.reshape(2, each, heads, 128), as_pages(*keys, 64).pages.reshape(4, 64, 1, 132), weights, ints(*lengths)
    got = drop_in.fp8_paged_mqa_logits(*tensors((*given, pages)), None, 150, clean_logits=True)
    want = np.full((2 * each, 150), -np.inf, np.float32)
    for row, scores in enumerate(logits(q, weights, *keys).reshape(-1, 4, 64)):
        length = np.ravel(lengths)[row // each] - (each - 1 - row % each)
        want[row, :length] = scores[pages[row // each]].ravel()[:length]
    assert_same(got, want)


@pytest.mark.parametrize("heads", [32, 72])
@pytest.mark.parametrize("width", [0, 100])
def test_ragged_logits(heads, width):
    rng, starts, ends = np.random.default_rng(0), ints(0, 0, 0, 77, 77, 150), ints(1, 70, 71, 77, 170, 999)
    (q, weights), keys = queries(rng, 6, heads), random_keys(rng, 200)
    got = drop_in.fp8_mqa_logits(*tensors((q, keys, weights, starts, ends)), clean_logits=True, max_seqlen_k=width)
    want = np.full((6, width or 200), -np.inf, np.float32)
    for row, scores, start, end in zip(want, logits(q, weights, *keys), starts, ends.clip(0, 200), strict=True):
        row[0 if width else start :][: end - start] = scores[start:end]
    assert_same(got, want)


def test_a_bad_argument_is_named():
    q, weights = tensors(queries(np.random.default_rng(0), 2, 32))
    with pytest.raises(ValueError, match="q must have 4 axes"):
        drop_in.fp8_paged_mqa_logits(q, q, weights, weights, weights, None, 64)
    with pytest.raises(TypeError, match="kv must be a pair"):
        drop_in.fp8_mqa_logits(q, [q], weights, weights, weights)


def lifelike(rows, heads, slots):
    rng = np.random.default_rng(0)
    q, keys = ((50 * rng.normal(size=shape)).astype(E4M3) for shape in ((rows, heads, 128), (slots, 128)))
    return q, rng.normal(size=(rows, heads)).astype(np.float32), (keys, rng.random(slots, np.float32))


def assert_within_float32(got, want, visible):
    assert (got.shape, got.dtype, got.stride(0) % 256) == (want.shape, want.dtype, 0)
    torch.testing.assert_close(got[visible], want[visible], rtol=0, atol=1e-6 * want[visible].abs().max().item())


@NEEDS_DEEP_GEMM
@pytest.mark.parametrize(("heads", "each"), [(64, 1), (32, 2)])
def test_paged_logits_are_deepgemms(heads, each):
    gemm, (q, weights, keys) = peers.deep_gemm(), lifelike(5 * each, heads, 6400)
    q, weights, cache, lengths = tensors((q, weights, as_pages(*keys, 64).pages, ints(2, 64, 999, 3001, 4096)))
    lengths = lengths[:, None] - torch.arange(each - 1, -1, -1, device=DEVICE).int()
    pages, schedule = torch.randint(100, (5, 64), device=DEVICE).int(), gemm.get_paged_mqa_logits_metadata
    given = q.view(5, each, heads, 128), cache.view(-1, 64, 1, 132), weights, lengths, pages
    given += schedule(lengths, 64, gemm.get_num_sms()), 4096
    got, want = (x.fp8_paged_mqa_logits(*given, clean_logits=False) for x in (drop_in, gemm))
    assert_within_float32(got, want, torch.arange(4096, device=DEVICE) < lengths.view(-1, 1))


@NEEDS_DEEP_GEMM
def test_ragged_logits_are_deepgemms():
    q, weights, keys = lifelike(300, 64, 5000)
    starts, ends = ints(0, 1003).repeat([100, 200]), ints(*range(904, 1004), *range(4801, 5001))
    given = tensors((q, keys, weights, starts, ends))
    got, want = (x.fp8_mqa_logits(*given, clean_logits=False) for x in (drop_in, peers.deep_gemm()))
    columns = torch.arange(5000, device=DEVICE)
    assert_within_float32(got, want, (given[3][:, None] <= columns) & (columns < given[4][:, None]))
