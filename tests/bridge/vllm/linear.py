"""Linear attention: each kind of batch through a whole layer, with the plugin and without, from the same pools."""

import contextlib
from unittest import mock

import torch

from pallas_kernels.bridge.vllm import delta
from pallas_kernels.bridge.vllm.common import vllm
from tests.bridge.vllm.worker import CONTEXT, LAYER, REQUESTS, Worker
from tests.support import DEVICE, ON_GPU

_TRACKED_SLOT, _LONG = 40, 3000 if ON_GPU else 130
_CACHING = dict(enable_prefix_caching=True, mamba_block_size=CONTEXT)


class Linear:
    def __init__(self, worker, make):
        with worker.building():
            self.layer = make(worker.vllm_config.model_config.hf_text_config, worker.vllm_config, LAYER).eval()
        for name, x in self.layer.named_parameters():
            x.data.normal_(float("norm" in name), 0.3 if x.ndim != 2 else x.shape[1] ** -0.5)
        self.worker, self.tokens = worker, self.layer.num_spec + 1
        pools = zip(self.layer.get_state_shape(), self.layer.get_state_dtype(), strict=True)
        self.layer.kv_cache = [
            torch.randn(_TRACKED_SLOT + 1, 2, *x, dtype=kind, device=DEVICE)[:, 1] for x, kind in pools
        ]
        spec = self.layer.get_kv_cache_spec(worker.vllm_config)
        builder = self.layer.get_attn_backend().get_builder_cls()
        self.builder = builder(spec, [LAYER], worker.vllm_config, torch.device(DEVICE))
        self.table = (1 + torch.randperm(REQUESTS * self.tokens).view(REQUESTS, -1)).int().to(DEVICE)

    def batch(self, contexts, counts, accepted=None, checkpoints=None):
        """A request that has `accepted` some tokens verifies drafts. One without a context is padding."""
        table = self.table[: len(counts)] * (torch.tensor(contexts, device=DEVICE) > 0)[:, None]
        drafts = {}
        if accepted:
            numbers = [n - 1 if x else -1 for n, x in zip(counts, accepted, strict=True)]
            drafts = dict(num_accepted_tokens=torch.tensor(accepted, device=DEVICE).clamp_min(1).int())
            drafts |= dict(num_decode_draft_tokens_cpu=torch.tensor(numbers, dtype=torch.int32))
        requests = self.worker.requests(table, contexts, counts, mamba_prefill_checkpoints=checkpoints)
        return {LAYER: self.builder.build(0, requests, **drafts)}

    def run(self, batch, hidden_states):
        is_kimi = hasattr(self.layer, "o_norm")
        with self.worker.step(batch):
            return self.layer(hidden_states, *[None] * is_kimi)

    def blank(self, rows):
        return torch.randn(rows, self.layer.hidden_size, dtype=torch.bfloat16, device=DEVICE)

    def compare(self, contexts, counts, **options):
        hidden_states, pools = self.blank(sum(counts) + 2), self.layer.kv_cache
        before = [x.clone() for x in pools]
        with self.worker.without_plugin():
            want = self.run(self.batch(contexts, counts, **options), hidden_states)
        wanted = [x.clone() for x in pools]
        torch._foreach_copy_(pools, before)
        got = self.run(batch := self.batch(contexts, counts, **options), hidden_states)
        live = sum(n for n, context in zip(counts, contexts, strict=True) if context)
        _assert_close(got[:live], want[:live])
        assert torch.equal(pools[0], wanted[0]) and not torch.equal(pools[0], before[0])
        changed, should_change = ((x[1] != before[1]).flatten(1).any(1) for x in (pools, wanted))
        assert torch.equal(changed, should_change) and changed[_TRACKED_SLOT] == ("checkpoints" in options)
        _assert_close(pools[1][changed].flatten(1), wanted[1][changed].flatten(1))
        if ON_GPU and not batch[LAYER].num_prefills:
            replay = self.worker.replayed(lambda: self.run(batch, hidden_states))
            torch._foreach_copy_(pools, before)
            assert torch.equal(replay()[:live], got[:live])

    def warm_up(self):
        self.worker.get_ready()
        for requests in 1, 2, 3, 5, REQUESTS:
            batches = [([9] * requests, [1] * requests, {}), ([_LONG] * requests, [*[1] * (requests - 1), _LONG], {})]
            batches += [([2] * requests, [2] * requests, {})]
            for last in [(self.tokens, 1), (70, 0)] if self.tokens > 1 else ():
                counts, accepted = zip(*[(2, 1)] * (requests - 1), last, strict=True)
                batches.append(([99] * requests, list(counts), dict(accepted=accepted)))
            for contexts, counts, options in batches:
                batch = self.batch(contexts, counts, **options)
                with self.worker.planning_no_new_kernel():
                    self.run(batch, self.blank(sum(counts)))


def _assert_close(got, want):
    """Row by row. A request's first output can be tiny before its norm, and so err more."""
    errors = (got.float() - want.float()).norm(dim=1) / want.float().norm(dim=1)
    assert errors.max() < 0.1 and errors.mean() < 0.02, errors


def _served(worker):
    calls = worker.calls()
    assert all(x["handed_back"].keys() <= {"a test"} for x in calls.values()), calls
    return {name for name, x in calls.items() if x["served"]}


def _without_drafts(linear):
    linear.compare([9, 5, 0], [1, 1, 1])
    linear.compare([9, 70, 8], [1, 70, 2], checkpoints={1: (64, _TRACKED_SLOT)})
    linear.warm_up()


def _with_drafts(linear):
    linear.compare([9, 20, 7, 0], [3, 1, 2, 0], accepted=[2, 3, 1, 0])
    linear.compare([9, 4, 7], [3, 4, 2], accepted=[3, 0, 2])
    linear.compare([9, 5], [1, 1])
    linear.warm_up()


def _qwen(**settings):
    worker = Worker("qwen3.5", dict(linear_num_key_heads=1, linear_num_value_heads=2), **settings)
    return Linear(worker, vllm("model_executor.layers.mamba.gdn.qwen_gdn_linear_attn").QwenGatedDeltaNetAttention)


def qwen():
    _without_drafts(linear := _qwen(**_CACHING))
    assert _served(linear.worker) == {"gdn.layer"}


def qwen_with_drafts():
    """The layer hands the norm on too, as it does where vLLM has its own fused kernel."""
    linear = _qwen(drafts=2, enable_prefix_caching=False)
    linear.layer.enable_fused_gdn_spec_decode = True
    _with_drafts(linear)
    assert _served(linear.worker) == {"gdn.layer_with_norm"}
    _assert_large_batches_are_handed_back(linear)


def _assert_large_batches_are_handed_back(linear):
    """The layer has two heads."""

    def wins(*batch, **options):
        return delta.gdn_wins(linear.layer, linear.batch(*batch, **options)[LAYER])

    with mock.patch.dict(delta.MOST_GDN_HEADS, prefill=2, verify=2, decode=2):
        with mock.patch.object(linear.layer, "gdn_prefill_backend", "flashinfer"):
            assert wins([9], [9]) and not wins([9, 9], [9, 9])
            with mock.patch.object(delta, "_SPLIT_PREFILL", 100):
                assert wins([512], [512]) and not wins([513], [513])
        with mock.patch.object(linear.layer, "gdn_prefill_backend", "triton"):
            assert wins([9, 9], [9, 9])
        for is_fused in False, True:
            with mock.patch.object(linear.layer, "_can_use_fused_gdn_mtp_decode", return_value=is_fused):
                assert wins([9], [3], accepted=[1]) and wins([9, 9], [3, 3], accepted=[1, 1]) != is_fused
        for requests, is_served in (2, False), (1, True):  # A refusal must not stick to the smaller batch.
            before = linear.worker.calls()["gdn.layer_with_norm"]["served"]
            with linear.worker.pretending_cuda() if not is_served else contextlib.nullcontext():
                linear.run(linear.batch([9] * requests, [1] * requests), linear.blank(requests))
            assert linear.worker.calls()["gdn.layer_with_norm"]["served"] == before + is_served


def _kimi(module, name, gate, **settings):
    config = dict(kda_layers=[1], full_attn_layers=[2], head_dim=128, num_heads=2, short_conv_kernel_size=4) | gate
    worker = Worker("kimi-linear", dict(num_hidden_layers=2, linear_attn_config=config), **settings)
    return Linear(worker, getattr(vllm(module), name))


_KIMI_LINEAR = "model_executor.layers.mamba.gdn.kimi_gdn_linear_attn", "KimiGatedDeltaNetAttention", {}
_KIMI_K3 = "models.kimi_k3.nvidia.kda", "KimiK3DeltaAttention", dict(use_full_rank_gate=True, gate_lower_bound=-5.0)


def kimi_linear():
    _without_drafts(linear := _kimi(*_KIMI_LINEAR, **_CACHING))
    assert _served(linear.worker) == {"kda.layer"}
    with linear.worker.pretending_cuda():
        linear.run(linear.batch([20], [20], checkpoints={0: (16, _TRACKED_SLOT)}), linear.blank(20))
    assert "checkpoints at multiples of 64" in str(linear.worker.calls())


def kimi_k3_with_drafts():
    _with_drafts(linear := _kimi(*_KIMI_K3, drafts=2, enable_prefix_caching=False))
    assert _served(linear.worker) == {"kda.layer"}
