"""SGLang's real scheduler on a CPU: its plugin loader, model, pools and back ends, with our kernels interpreted.

SGLang's configuration is global, so a process can hold only one.
"""

import contextlib
import itertools
import json
import os
import pathlib
import pkgutil
import tempfile
from unittest import mock

import torch

from bench.models import stand_ins, weights
from bench.models.shapes import MODELS
from pallas_kernels import dispatch
from pallas_kernels.bridge.sglang import plugin, warming
from pallas_kernels.indexer import scratch
from tests.bridge import interpreted_triton
from tests.support import SMALL_GPU, SMALL_SLAB, TINY_GPU, recording_kernels

CONTEXT = 3072


def sglang(name):
    return pkgutil.resolve_name(f"sglang.srt.{name}")


def _allow_a_cpu():
    """Its RoPE would look for an accelerator, and its metadata would plan launches of its CUDA kernels."""
    stand_ins.install()
    os.environ["SGLANG_FP8_PAGED_MQA_LOGITS_TORCH"] = "1"
    hooks = sglang("plugins.hook_registry")
    plan = "sglang.kernels.ops.attention.dsv4.topk.plan_topk_v2"
    hooks.HookRegistry.register(plan, lambda lengths, **_: torch.empty(len(lengths) + 1, 2), hooks.HookType.REPLACE)
    rope = sglang("layers.rotary_embedding.factory")
    rope.get_rope_cpu = lambda *args: rope.get_rope(*args[:-1])
    sglang("layers.rotary_embedding.base")._is_cpu = True
    sglang("layers.rotary_embedding.rope_variant").get_device = lambda: "cpu"
    warming.step_beyond_the_graphs = warming._prefill = lambda *_: None  # A whole step needs those kernels too.


class Server:
    def __init__(self, model, variant, families, config, **settings):
        os.environ["PALLAS_KERNELS_SGLANG"] = families
        dispatch.forced_target.set(dispatch.Target(TINY_GPU if "fp8" in families else SMALL_GPU, interpreted=True))
        scratch.MOST_ROWS = SMALL_SLAB
        _allow_a_cpu()
        interpreted_triton.mend("sglang.kernels.ops.attention.fla.fused_recurrent")
        register, plugins = plugin.register, []
        plugin.register = lambda: plugins.append(register())
        sglang("plugins").load_plugins()
        (self.plugin,) = plugins
        with tempfile.TemporaryDirectory() as folder:
            config = MODELS[model].config | dict(vocab_size=256, hidden_size=256, intermediate_size=128) | config
            pathlib.Path(folder, "config.json").write_text(json.dumps(config))
            settings |= dict(model_path=folder, load_format="dummy", skip_tokenizer_init=True, device="cpu")
            settings |= dict(context_length=CONTEXT, max_running_requests=4, max_total_tokens=5 * CONTEXT)
            settings |= dict(grammar_backend="none", sampling_backend="pytorch", disable_cuda_graph=True)
            args = sglang("server_args.ServerArgs")(**MODELS[model].variants[variant].settings | settings)
            ranks = sglang("managers.scheduler.SpawnRanks")(world_rank=0, dp_rank=None, gpu_id=0)
            sglang("runtime_context.publish")(args, role="scheduler", ranks=ranks)
            self.scheduler = sglang("managers.scheduler.Scheduler")(args, sglang("server_args.PortArgs").init_new(args))
        self.runner = self.scheduler.tp_worker.model_runner
        weights.make_lifelike(self.runner.model)
        with recording_kernels() as self._warm:
            self.scheduler.get_init_info()
        self.table, page = self.runner.req_to_token_pool.req_to_token, self.scheduler.page_size
        pages = 1 + torch.randperm(4 * CONTEXT // page).view(4, -1, 1)
        self.table[1:5, :CONTEXT] = (pages * page + torch.arange(page)).flatten(1)

    def modules(self, class_name):
        return [x for x in self.runner.model.modules() if type(x).__name__ == class_name]

    def served(self):
        """By hook, from the report that an operator gets. Nothing may have been handed back."""
        request = sglang("managers.io_struct.GetInternalStateReq")()
        calls = self.scheduler.get_internal_state(request).internal_state["pallas_kernels"]["calls"]
        assert all(x["handed_back"].keys() <= {"a test"} for x in calls.values()), calls
        return {name: x["served"] for name, x in calls.items()}

    def pretending_cuda(self):
        """SGLang's Triton launchers insist on CUDA tensors."""
        return mock.patch.object(torch.Tensor, "is_cuda", True)

    @contextlib.contextmanager
    def without_plugin(self):
        with mock.patch.object(self.plugin, "obstacle", "a test"), self.pretending_cuda():
            yield

    @contextlib.contextmanager
    def needing_no_new_kernel(self):
        with recording_kernels() as used:
            yield
        assert used and used <= self._warm, [x.description for x in used - self._warm]

    @contextlib.contextmanager
    def batch(self, mode, requests, contexts, counts, prepare=lambda batch: None):
        """Each request has `counts` new tokens, the last of `contexts`. Those of "TARGET_VERIFY" are drafts."""
        requests, ends, new = map(torch.tensor, (requests, contexts, counts))
        positions = torch.cat([torch.arange(end - n, end) for end, n in zip(contexts, counts, strict=True)])
        fields, lengths = {}, ends
        if mode == "TARGET_VERIFY":
            mask, lengths = torch.ones(1, dtype=torch.bool), ends - new
            make = sglang("speculative.spec_info.create_dummy_verify_input")
            fields = dict(spec_info=make(self.runner.spec_algorithm, mask, counts[0], False))
        if mode == "EXTEND":
            starts = torch.tensor([0, *itertools.accumulate(counts[:-1])])
            fields = dict(extend_num_tokens=len(positions), extend_start_loc=starts.int(), extend_seq_lens=new.int())
            fields |= dict(extend_prefix_lens=(ends - new).int(), extend_prefix_lens_cpu=(ends - new).tolist())
            fields |= dict(extend_seq_lens_cpu=counts)
        batch = sglang("model_executor.forward_batch_info.ForwardBatch")(
            forward_mode=sglang("model_executor.forward_batch_info.ForwardMode")[mode],
            batch_size=len(requests),
            input_ids=0 * positions,
            req_pool_indices=requests,
            seq_lens=lengths,
            seq_lens_cpu=lengths,
            seq_lens_sum=int(lengths.sum()),
            out_cache_loc=self.table[requests.repeat_interleave(new), positions].long(),
            positions=positions,
            spec_algorithm=self.runner.spec_algorithm,
            **fields,
        )
        prepare(batch)
        self.runner.runner_ids.bind_runner_slots(batch)
        self.runner.attn_backend.init_forward_metadata(batch)
        contexts = sglang("model_executor.forward_context")
        current = contexts.ForwardContext(attn_backend=self.runner.attn_backend)
        with torch.no_grad(), contexts.forward_context(current, forward_batch=batch):
            yield batch
