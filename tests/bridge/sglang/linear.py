"""The checks of `models` for linear attention: each call with the plugin and without, from the same pools."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import pallas_kernels as pk
from bench.models import stand_ins
from pallas_kernels import bridge
from pallas_kernels.bridge.sglang import tuples
from tests.bridge.sglang.server import Server, sglang

_SETTINGS = dict(attention_backend="triton", disable_radix_cache=True, max_mamba_cache_size=6)
_TREE = dict(speculative_num_draft_tokens=6)
_FIRST_CHILDREN = [[1, 3, 4, 5, -1, -1], [1, 2, -1, -1, 5, -1]]
_NEXT_SIBLINGS = [[-1, 2, -1, -1, -1, -1], [-1, 4, 3, -1, -1, -1]]


def assert_close(got, want, tolerance):
    assert got.shape == want.shape and (got.float() - want.float()).norm() <= tolerance * want.float().norm()


class Layers:
    """Two linear layers, so that the second must use what the first has worked out."""

    def __init__(self, server, class_name, project):
        self.server, self.modules, self.project = server, server.modules(class_name), project
        self.hybrid = server.runner.attn_backend
        self.backend = self.hybrid.linear_attn_backend
        server.runner.req_to_token_pool.req_index_to_mamba_index_mapping[1:4] = torch.tensor([3, 1, 2])
        pools = self.backend.state_pool.mamba_cache
        self.pools = [pools.temporal.normal_(std=0.1), pools.conv[0].normal_()]
        self.start, self.inputs = [x.clone() for x in self.pools], torch.randn(80, 256, dtype=torch.bfloat16)

    def attend(self, batch):
        x = self.inputs[: len(batch.positions)]
        return torch.cat([module.attn(batch, *self.project(module, x)) for module in self.modules])

    def run(self, step):
        for pool, start in zip(self.pools, self.start, strict=True):
            pool.copy_(start)
        return step(), *(x.clone() for x in self.pools)

    def compare(self, step, judge=None):
        got = self.run(step)
        with contextlib.nullcontext() if judge else self.server.without_plugin():
            want = self.run(judge or step)
        assert not torch.equal(want[1], self.start[0]) and torch.equal(got[2], want[2])
        assert_close(got[0], want[0], 1.5e-2)
        for a, b in zip(got[1].flatten(0, 1), want[1].flatten(0, 1), strict=True):
            assert_close(a, b, 1.5e-2)

    def decode(self):
        with self.server.batch("DECODE", [2, 1], [9, 20], [1, 1]) as batch:
            return self.attend(batch)

    def verify(self, counts=(4, 4), last=(3, 1), prepare=lambda batch: None):
        """And commit, with the first request's root also going to the prefix cache."""

        def track(batch):
            batch.mamba_track_indices = torch.tensor([4, 5])
            prepare(batch)

        with self.server.batch("TARGET_VERIFY", [2, 1], [9, 20], list(counts), track) as batch:
            out, tracked = self.attend(batch), (batch.mamba_track_indices, torch.tensor([0, -1]))
            self.hybrid.update_mamba_state_after_mtp_verify(torch.tensor(last), *tracked, self.server.runner.model)
        return out

    def verify_trees(self):
        def link(batch):
            links = map(torch.tensor, (_FIRST_CHILDREN, _NEXT_SIBLINGS))
            batch.spec_info.retrieve_next_token, batch.spec_info.retrieve_next_sibling = links

        return self.verify((6, 6), (5, 3), link)

    def verify_ragged(self):
        def pack(batch):
            batch.ragged_verify_layout = SimpleNamespace(qo_indptr_device=torch.tensor([0, 4, 6]).int())

        with mock.patch.object(self.hybrid.full_attn_backend, "init_forward_metadata"):
            return self.verify((4, 2), (2, 1), pack)

    def prefill(self, in_graph=False):
        """A new prompt that is cached after 64 tokens, and one that goes on. A graph has tables of its own."""

        def track(batch):
            batch.mamba_track_indices, batch.mamba_track_mask = torch.tensor([5, 4]), torch.tensor([False, True])
            batch.mamba_track_seqlens = torch.tensor([64, 70])

        with self.server.batch("EXTEND", [2, 1], [30, 70], [2, 70], track) as batch:
            if in_graph:
                module = "gdn_prefill_graph:GDN" if "GDN" in type(self.backend).__name__ else "kda_prefill_graph:KDA"
                sizes = dict(num_tokens=72, max_seqs_cap=3, cache_index_dtype=torch.int32)
                kind = sglang(f"layers.attention.linear.{module}PrefillGraphMetadata")
                tables = kind.allocate(track=True, device="cpu", **sizes)
                with mock.patch.object(torch.Tensor, "pin_memory", lambda x: x):
                    self.backend.refresh_prefill_graph_metadata(tables, batch)
            return self.attend(batch)

    @torch.no_grad()
    def prefill_by_hand(self):
        """Triton's interpreter cannot multiply BF16, as SGLang's prefill does. So our reference is the judge."""
        outputs = []
        for i, module in enumerate(self.modules):
            x, (qkv, a, b) = module.attn, self.project(module, self.inputs[:72])
            weights = pk.KdaWeights(x.conv_weights, x.A_log.view(-1), x.dt_bias.view(-1), x.bias)
            is_kda, ints = x.num_k_heads == x.num_v_heads, torch.tensor
            out, _ = (functools.partial(bridge.kda_prefill, lower_bound=None) if is_kda else bridge.gdn_prefill)(
                qkv, a.reshape(72, x.num_v_heads, *[128] * is_kda), b.reshape(72, -1), weights,
                pk.KdaState(*self.pools), ints([1, 3]), ints([0, 2, 72]), has_state=ints([1, 0]), layer=i,
                track_slots=ints([-1, 4]), track_lengths=ints([0, 64]), implementation="xla",
            )  # fmt: skip
            outputs.append(out[None])
        return torch.cat(outputs)

    def compare_prefills(self):
        for in_graph in False, True:
            self.compare(functools.partial(self.prefill, in_graph), self.prefill_by_hand)
        self.backend.prefill_graph_metadata = None

    def assert_commits_were_warmed(self):
        with self.server.needing_no_new_kernel():
            self.hybrid.update_mamba_state_after_mtp_verify(torch.tensor([0]), None, None, self.server.runner.model)


def _kimi(variant, **settings):
    """Two heads give the projection's rows a pitch of 1,026, which is no multiple of 16 bytes."""

    def project(module, x):
        qkv, beta, gate, _ = module.forward_qkvbfg_fused(x)
        assert qkv.stride(0) % 8
        return qkv, gate[None], beta[None]

    layers = dict(kda_layers=[1, 2], full_attn_layers=[3], head_dim=128, num_heads=2, short_conv_kernel_size=4)
    config = dict(num_hidden_layers=3, linear_attn_config=layers)
    return Layers(Server("kimi-linear", variant, "kda", config, **_SETTINGS, **settings), "KimiDeltaAttention", project)


def kimi_trees():
    x = _kimi("trees", **_TREE)
    x.compare(x.decode)
    x.compare(x.verify_trees)
    assert x.server.served() == {"kda.decode": 2, "kda.verify": 2, "kda.commit_snapshots": 1}
    x.assert_commits_were_warmed()


def kimi_ring():
    x = _kimi("ring")
    x.compare(x.verify)
    x.compare(x.verify_ragged)
    x.assert_commits_were_warmed()
    x.compare_prefills()
    assert x.server.served() == {"kda.verify": 4, "kda.commit_ring": 3, "kda.prefill": 4}


def _qwen(variant, **settings):
    def project(module, x):
        qkvz, ba = module._forward_input_proj(x)
        return qkvz[:, :512], ba[:, 2:], ba[:, :2]

    config = dict(num_hidden_layers=3, full_attention_interval=3, linear_num_key_heads=1, linear_num_value_heads=2)
    server = Server("qwen3.5", variant, "gdn", config, **_SETTINGS, **settings)
    for layer in server.modules("RadixLinearAttention"):  # Triton's interpreter cannot multiply BF16.
        layer.conv_weights = layer.conv_weights.float()
    return Layers(server, "Qwen3_5GatedDeltaNet", project)


def qwen_trees():
    def decode_whole_projections():
        with x.server.batch("DECODE", [2, 1], [9, 20], [1, 1]) as batch:
            qkvz, ba = x.modules[0]._forward_input_proj(x.inputs[:2])
            out, z = x.modules[0].attn(batch, (qkvz, ba), ba, ba)
        assert torch.equal(z, qkvz[:, 512:].view(2, 2, 128))
        return out

    x = _qwen("trees", **_TREE)
    x.compare(x.decode)
    assert torch.equal(x.run(decode_whole_projections)[0], x.run(x.decode)[0][:1])
    x.compare(x.verify_trees)
    assert x.server.served() == {"gdn.decode": 5, "gdn.verify": 2, "kda.commit_snapshots": 1}
    x.assert_commits_were_warmed()


def qwen_chains():
    """With SGLang's default scratch, which it would choose only on a GPU."""
    stand_ins.install()
    sglang("mem_cache.kv_cache_configurator:KVCacheConfigurator")._linear_lossless_verify_enabled = lambda self: True
    x = _qwen("chains")
    sglang("layers.attention.hybrid_linear_attn_backend")._REPLAY_USE_PTX = False
    x.compare_prefills()
    x.compare(x.verify)
    x.assert_commits_were_warmed()
    assert x.server.served() == {"gdn.verify": 2, "gdn.skip_replay": 3, "gdn.commit_ring": 2, "gdn.prefill": 4}

    # Whichever side has the scratch keeps it.
    ours, unusual = x.run(x.verify), mock.patch.object(x.modules[0].attn, "activation", "swish")
    with unusual, pytest.raises(RuntimeError, match="holds our ring"):
        x.verify()
    tuples.loan_of(x.backend).is_ours = None
    with unusual, x.server.pretending_cuda():
        theirs = x.run(x.verify)
    assert tuples.loan_of(x.backend).is_ours is False and not torch.equal(theirs[1], ours[1])
    assert_close(theirs[1], ours[1], 1.5e-2)
