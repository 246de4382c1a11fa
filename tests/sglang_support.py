"""Calls of each SGLang function that we replace, with stand-ins for the server's objects.

A scenario is given a namespace of those functions, ours or SGLang's. It returns a call, and what that must give.
"""

import dataclasses
from types import SimpleNamespace

import blocks_support
import kda_support
import numpy as np
import torch
from prefill_support import ragged
from support import BF16, DEVICE, E4M3, REFERENCE, ints, problem, tensors

import pallas_kernels as pk
from pallas_kernels import bridge

K, BLOCKS, CAPACITY = 512, 128, 2048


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
    offsets, plan = tensors(ints(0, 5000, 9000)), sg.plan_topk_v2(lengths)

    def call():
        sg.topk_transform_paged_v2(scores, lengths, pages, slots := full(3, K), 64, plan, raw := full(3, K))
        sg.topk_transform_paged_v2(scores, lengths, None, alone := full(3, K), 1, plan)
        sg.topk_transform_ragged_v2(scores.clone(), lengths, out_offsets=offsets, out_indices=(shifted := full(3, K)))
        deep = sg.topk_page_transform(scores, K, page_table=pages, page_size=64, end=lengths)
        return [x.sort().values for x in (slots, raw, alone, shifted, deep)]

    want = REFERENCE.top_k(given[0], K, given[1], table=pk.PageTable(given[2], 64))
    shifted = REFERENCE.top_k(given[0], K, given[1], offsets=ints(0, 5000, 9000))
    return call, [np.sort(x) for x in (want.slots, want.positions, want.positions, shifted, want.slots)]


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


def kda_commits(sg):
    snapshots, ring = (kda_support.problem([3, -1, 0], 4, ring=ring, layers=(2,), pool=6) for ring in (False, True))
    indices = snapshots.slots, ints(3, 2, 1), ints(4, -1, -1), ints(1, -1, -1)
    slots, accepted, track_slots, track_steps = tensors(indices)
    start, states, t = tensors((ring.state, snapshots.scratch, ring.scratch))

    def pools(windows, **members):
        return SimpleNamespace(
            temporal=start.recurrent.clone(), conv=[start.conv.clone()], intermediate_conv_window=[windows], **members
        )

    def call():
        a = pools(states.conv, intermediate_ssm=states.recurrent)
        sg.scatter_mamba_states_after_mtp_verify(a, slots, accepted - 1, track_slots, track_steps)
        b = pools(t.conv, replayssm_rawk=t.k, replayssm_rawv=t.v, replayssm_g=t.log_decay, replayssm_beta=t.beta)
        sg.commit_kda_replayssm_after_verify(
            spec_state=b, state_batch_indices=slots, accept_lens=accepted, last_correct_step_indices=accepted - 1,
            mamba_track_indices=track_slots, mamba_steps_to_track=track_steps,
        )  # fmt: skip
        return [pk.KdaState(x.temporal, x.conv[0]) for x in (a, b)]

    track = dict(track_slots=indices[2], track_steps=indices[3])
    return call, [REFERENCE.kda_commit(ring.state, x.scratch, *indices[:2], **track) for x in (snapshots, ring)]


SCENARIOS = [paged_scores, top_k, minimax_selector, minimax_ranks, kda_cute, kda_triton, kda_commits]

DECODE_FIELDS = "paged_metadata", "is_verify", "index_q"
PREFILL_FIELDS = (
    *("req_pool_indices", "k_slots", "index_plans", "kv_page_table", "seq_lens_cpu", "rows_per_request"),
    *("rows_per_request_device", "out_raw_indices", "row_shard"),
)
SHARED_FIELDS = "indexer", "layer_id", "compress_ratio", "freqs_cis", "x", "q_lora", "positions", "req_rows"


class Server:
    """A pool and an indexer module whose projections are the identity, for requests with `counts` new rows."""

    def __init__(self, counts, contexts, ratio):
        self.x, _ = ragged(counts, contexts, CAPACITY, ratio=ratio, pages=96)
        self.x.table.pages[:] = np.random.default_rng(0).permutation(96).reshape(3, -1)
        self.counts, self.contexts, self.ratio = counts, contexts, ratio
        self.q, self.weights, self.cache, self.table, _ = tensors(list(self.x))
        pages = self.table.pages[..., None]
        self.req_to_token = (pages * 64 * ratio + torch.arange(64 * ratio, device=DEVICE)).flatten(1).int()
        ends = zip(counts, contexts, strict=True)
        self.positions = torch.cat([torch.arange(end - count, end, device=DEVICE) for count, end in ends])
        self.requests, self.freqs = self.table.requests.long(), torch.zeros(CAPACITY * ratio, device=DEVICE)
        self.indexer = SimpleNamespace(
            index_topk=K, queries=lambda q, *_: q, head_weights=lambda x: x, scores=self._scores
        )

    def get_index_k_with_scale_buffer(self, layer_id):
        return self.cache

    def get_low_ratio_index_k_dequant(self, layer_id, slots):
        parts = self.cache[:, :4096].reshape(-1, 64), self.cache[:, 4096:].reshape(-1, 4)
        return bridge.dequantize_fp4(*(part[slots] for part in parts))

    @staticmethod
    def _scores(q, keys, weights):
        return (torch.einsum("rhd,nd->rhn", q, keys).relu() * weights[..., None]).sum(1).float()

    def _shared(self, sign, rows=slice(None)):
        values = self.indexer, 0, self.ratio, self.freqs, self.weights[rows], sign * self.q[rows]
        fields = dict(zip(SHARED_FIELDS, (*values, self.positions[rows], self.requests[rows]), strict=True))
        return fields | {"out_page_indices": full(len(fields["x"]), K)}

    def decode(self, sign=1):
        metadata = SimpleNamespace(
            page_table=self.table.pages[self.requests],
            compressed_page_size=64,
            max_compressed_seq_len=CAPACITY,
            rows_per_request=self.counts[0],
        )
        return self._shared(sign) | dict(zip(DECODE_FIELDS, (metadata, True, None), strict=True))

    def prefill(self, sign=1, tails=None):
        counts, ends = tails or self.counts, np.cumsum(self.counts)
        fields = self._shared(sign, [row for n, end in zip(counts, ends, strict=True) for row in range(end - n, end)])
        lines = zip(self.req_to_token, self.contexts, strict=True)
        slots = torch.cat([line[: n // self.ratio * self.ratio : self.ratio] // self.ratio for line, n in lines]).long()
        values = torch.arange(3, device=DEVICE), slots, None, None, self.contexts, counts, tensors(ints(*counts))
        return fields | dict(zip(PREFILL_FIELDS, (*values, full(sum(counts), K), None), strict=True))

    def indexers(self, sg, selector=None):
        shared = dict(token_to_kv_pool=self, req_to_token=self.req_to_token, selector=selector)
        sizes = dict(page_size=256, candidate_topk_blocks=BLOCKS, candidate_block_size=8)
        return sg.make_full_topk_indexer(index_heads=32, index_topk=K, **shared), *sg.make_candidate_indexer(
            **shared, **sizes
        )


def decode_layers(server, indexers, record):
    """The slots that a dense layer, a source and a consumer choose."""
    inputs = [record(**server.decode(sign)) for sign in (1, 1, -1)]
    indexers[0].topk_decode(inputs[0])
    indexers[2].consume_decode(inputs[2], indexers[2].publish_decode(inputs[1]))
    return [x.out_page_indices for x in inputs]


def prefill_layers(server, indexers, record, tails):
    """Likewise; the consumer runs only on the tails, and is not told each row's request."""
    inputs = [record(**server.prefill()), record(**server.prefill())]
    inputs.append(record(**server.prefill(-1, tails) | {"req_rows": None}))
    indexers[0].topk_prefill(inputs[0])
    indexers[1].consume_prefill(inputs[2], indexers[1].publish_prefill(inputs[1]).tail(tails))
    return [pk.Selection(x.out_raw_indices, x.out_page_indices) for x in inputs]
