"""The scorers and the writer know no format: they run one that this file makes up, of BF16 keys with a BF16 scale."""

import dataclasses

import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import dispatch
from pallas_kernels.gpu import packed
from pallas_kernels.op import Op, no_results
from pallas_kernels.scoring import op as scoring
from pallas_kernels.scoring import writer_op
from tests.support import BF16, assert_same, ints

PAGE, SLOTS = 16, 320


@dataclasses.dataclass(frozen=True)
class Doubled:
    """It stores keys as they are, with a scale of 2."""

    payload_bytes: int = 256
    order: tuple = tuple(range(8))

    def read_scale(self, scales, key, quarter):
        return scales.load(key)[0]

    def widen(self, keys):
        return [[packed.multiply_pairs(x, key.scale) for x in key.payload] for key in keys]

    def store(self, share, x, payload, scale, where):
        for half, values in enumerate(x):
            size = 2 * share.run
            payload.advance(share.lane, size).store(size, values.pack(), offset=128 * half, where=where)
        scale.store(4, [0x40004000], where=where & (share.lane == 0))


def launch_store(launcher, call, out):
    writer_op.launch(launcher, call, Doubled(), Doubled())


def launch_scores(launcher, call, out):
    scorer = scoring.Scorer(launcher, call, Doubled())
    scorer.launch(scorer.context(), out, fill=True)


STORE = Op.of(
    "store_doubled", writer_op.StoreKeys, lambda call, out: writer_op.check(call, Doubled()), no_results, launch_store,
    print, updates="cache",
)  # fmt: skip
SCORES = Op.of(
    "doubled_scores", scoring.Scoring, lambda call, out: scoring.check(call, Doubled()),
    lambda empty, call: empty((call.q.shape[0], SLOTS), "float32"), launch_scores, print,
)  # fmt: skip


@pytest.mark.parametrize(("rows_per_request", "by_token"), [(1, False), (2, True)])
def test_keys_are_stored_and_scored_in_the_format_that_is_given(kernels, rows_per_request, by_token):
    rng, lengths = np.random.default_rng(0), ints(SLOTS, 77)
    keys, q = (rng.integers(-1, 2, (*shape, 128)).astype(BF16) for shape in ((SLOTS,), (2, 8)))
    weights, pages = rng.integers(-2, 3, (2, 8)).astype(BF16), rng.permutation(SLOTS // PAGE).astype(np.int32)
    slots = (pages[:, None] * PAGE + np.arange(PAGE, dtype=np.int32)).ravel()
    empty = np.zeros((SLOTS // PAGE, 260 * PAGE), np.uint8)
    cache = dispatch.run(STORE, writer_op.StoreKeys(empty, keys, slots, None, None, None, False, None), "pallas")
    table = pk.TokenTable(slots[None], ints(0, 0)) if by_token else pk.PageTable(pages[None], PAGE, ints(0, 0))
    call = scoring.Scoring(q, weights, cache, table, lengths, None, None, rows_per_request, None, None)

    products = np.maximum(np.einsum("rhd,nd->rnh", q.astype("f4"), 2 * keys.astype("f4")), 0)
    want = (products * weights.astype("f4")[:, None]).sum(-1).astype(BF16).astype("f4")
    assert_same(dispatch.run(SCORES, call, "pallas"), np.where(np.arange(SLOTS) < lengths[:, None], want, -np.inf))
