"""Calls of SGLang's functions of tensors.

A scenario is given a namespace of those functions, ours or SGLang's. It returns a call, and what that must give.
"""

import dataclasses
from types import SimpleNamespace

import numpy as np
import torch

import pallas_kernels as pk
from tests.blocks import support as blocks_support
from tests.kda import support as kda_support
from tests.support import BF16, DEVICE, E4M3, REFERENCE, few_bit_rope, ints, problem, tensors, vectors

K = 512


def full(*shape):
    return torch.full(shape, 85, dtype=torch.int32, device=DEVICE)


def paged_scores(sg):
    x = problem([700, 65, 1000], 1024, table_page=None, ratio=2)
    q, weights, cache, table, lengths = tensors(list(x))
    visible = torch.arange(1000, device=DEVICE) < lengths[:, None]

    def call():
        scores = sg.fp4_index_logits_paged(q, weights, table.requests, table.slots, lengths, cache, 64, 1000, 2)
        return scores.where(visible, -torch.inf)

    return call, REFERENCE.fp4_scores(*x)[:, :1000]


def top_k(sg):
    rng = np.random.default_rng(0)
    given = (
        rng.normal(size=(3, 4096)).astype(np.float32),
        ints(4000, 100, 2049),
        ints(*rng.permutation(192)).reshape(3, 64),
    )
    scores, lengths, pages = tensors(given)
    offsets, starts = tensors((ints(0, 5000, 9000), ints(0, 3001, 6)))
    plan = sg.plan_topk_v2(lengths)

    def call():
        sg.topk_transform_paged_v2(scores, lengths, pages, slots := full(3, K), 64, plan, raw := full(3, K))
        sg.topk_transform_paged_v2(scores, lengths, None, alone := full(3, K), 1, plan)
        sg.topk_transform_ragged_v2(scores.clone(), lengths, out_offsets=offsets, out_indices=(shifted := full(3, K)))
        deep = sg.topk_page_transform(scores, K, page_table=pages, page_size=64, end=lengths)
        sg.topk_transform_packed_v2(scores.clone(), lengths, pages, packed := full(3, K), 64, row_starts=starts)
        return [x.sort().values for x in (slots, raw, alone, shifted, deep, packed)]

    want = REFERENCE.top_k(given[0], K, given[1], table=pk.PageTable(given[2], 64))
    shifted = REFERENCE.top_k(given[0], K, given[1], offsets=ints(0, 5000, 9000))
    packed = REFERENCE.top_k(given[0], K, given[1], starts=ints(0, 3001, 6), table=pk.PageTable(given[2], 64)).slots
    return call, [np.sort(x) for x in (want.slots, want.positions, want.positions, shifted, want.slots, packed)]


def pooled(sg):
    rng, tokens = np.random.default_rng(0), ints(9001, 3, 2050)
    scores, slots = rng.normal(size=(3, 2304)).astype(np.float32), ints(*rng.permutation(3 * 9216)).reshape(3, -1)
    picks = REFERENCE.top_k(scores, K, tokens // 4)
    given, options = tensors(((scores, tokens // 4, 4, 4 * K), dict(page_table=slots, seq_lens=tokens)))

    def call():
        got = sg.topk_from_pooled_history_logits(*given, **options)
        return got.sort().values, got >= 0

    want = REFERENCE.expand_pooled(picks, tokens, pool_size=4, table=pk.TokenTable(slots))
    return call, (np.sort(want), want >= 0)


def writer(sg):
    rope, rng = few_bit_rope(0, 9, 2), np.random.default_rng(0)
    keys, weight = vectors(0, 9, spread=2), rng.normal(size=128).astype(BF16)
    positions, slots = rng.integers(0, 50, 9), np.int64([5, 0, 64, 127, 0, 1, 70, 2, 3])
    cache = np.zeros((2, 68 * 64), np.uint8)
    *given, pages = tensors([keys, weight, 1e-6, rope.table, positions, slots, cache])

    def call():
        sg.index_k_norm_rope_pack_store(*given, pages, ratio=2)
        return pages.clone()

    options = dict(rope=pk.Rope(rope.table, positions, 2), norm=pk.RmsNorm(weight, 1e-6), skip_slot=0)
    return call, REFERENCE.store_fp4_keys(cache, keys, slots, **options)


def _minimax():
    x = blocks_support.problem([2500, 1, 2049], 2560, dtypes=(BF16, E4M3))
    q, keys, table, lengths = tensors(list(x))
    tokens = (128 * table.pages[..., None] + torch.arange(128, device=DEVICE)).flatten(1).int()
    return x, (q, keys[:, None], tokens, table.requests, lengths)


def minimax_selector(sg):
    x, (q, keys, tokens, requests, lengths) = _minimax()
    options = dict(disable_index_value=True, page_size=128, k_scale=0.5)

    def call():
        return sg.flash_decode_with_topk_idx(
            q, None, keys, None, tokens, lengths, 2560, requests, 128, 16, 1, 2, **options
        )[1]

    return call, blocks_support.by_sorting(x, 16, 1, 2)


class Replayed:
    """A group of ranks that run in turn. What a rank gathers is what all sent at that point of their last turns."""

    def __init__(self, rank, sent):
        self.rank, self.sent, self.step = rank, sent, 0

    def all_gather_into_tensor(self, out, x):
        parts = self.sent.setdefault(self.step, [torch.zeros_like(x)] * (out.numel() // x.numel()))
        parts[self.rank], self.step = x.clone(), self.step + 1
        out.copy_(torch.cat(parts).view_as(out))

    def all_gatherv(self, x, sizes, output):
        parts = self.sent.setdefault(self.step, list(torch.zeros_like(output).split(sizes)))
        parts[self.rank], self.step = x.clone(), self.step + 1
        output.copy_(torch.cat(parts))


def minimax_ranks(sg):
    x, (q, *rest) = _minimax()

    def call():
        sent = {}
        for _ in range(3):  # Each turn carries the right values through one more gather.
            ranks = [SimpleNamespace(group=Replayed(rank, sent), rank=rank, world=4) for rank in range(4)]
            results = [sg.indexer_cp_call(each, q[:, each.rank, None], *rest, 2560, 0, 1) for each in ranks]
        assert len(sent) == 2
        return torch.cat(results)

    return call, blocks_support.by_sorting(x)


def _thirds(name, x, axis):
    return {f"{name}_{role}": part for role, part in zip("qkv", x.chunk(3, axis), strict=True)}


def _kda(ring=False, **options):
    x = kda_support.problem([1], 4, heads=12, pool=2, ring=ring, **options)
    trimmed = {name: y[:, :4].copy() for name, y in vars(x.scratch).items() if name in ("recurrent", "conv")}
    return x.replace(scratch=dataclasses.replace(x.scratch, **trimmed))


def kda_cute(sg):
    x = _kda()
    t = SimpleNamespace(**tensors(vars(x)))
    rows, offsets = tensors((ints(0), ints(0, 4)))

    def call():
        out = sg.fused_kda_decode_mtp_dspark(
            **_thirds("x", t.qkv.view(1, 4, 36, 128), 2), **_thirds("w", t.weights.conv, 0),
            **_thirds("cs", t.state.conv.mT, -2), **_thirds("intermediate_conv", t.scratch.conv.mT, -2),
            g=t.gate, beta=t.beta, A_log=t.weights.a_log, dt_bias=t.weights.dt_bias, recurrent_state=t.state.recurrent,
            intermediate_ssm=t.scratch.recurrent, intermediate_state_indices=rows, ssm_state_indices=t.slots,
            cu_seqlens=offsets, lower_bound=-5.0,
        )  # fmt: skip
        return out, t.scratch

    return call, x.verify(REFERENCE, round_conv=False)


def kda_triton(sg):
    x = _kda(ring=True, bias=True)
    t, rows = SimpleNamespace(**tensors(vars(x))), tensors(ints(0))
    ring = dict(zip(("rawk", "rawv", "g", "beta"), vars(t.scratch).values(), strict=False))

    def call():
        out = sg.fused_kda_conv_gating_verify(
            t.qkv[0], t.weights.conv, t.weights.conv_bias, t.state.conv.clone().mT, t.slots, t.scratch.conv.mT, rows,
            t.gate, t.beta, t.weights.a_log, t.weights.dt_bias, t.state.recurrent, t.slots, None, 128**-0.5, 4, 12, 12,
            128, 128, -5.0, cache_ring=True, **{f"replayssm_{name}": y for name, y in ring.items()},
        )  # fmt: skip
        return out, t.scratch

    return call, x.verify(REFERENCE)


SCENARIOS = [paged_scores, top_k, pooled, writer, minimax_selector, minimax_ranks, kda_cute, kda_triton]
