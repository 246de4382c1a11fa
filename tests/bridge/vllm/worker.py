"""vLLM's real plugin loader, configuration, layers and metadata builders, around a worker that loads no model.

On a CPU both sides' kernels are interpreted. vLLM's configuration is global, so a process can hold only one.
"""

import contextlib
import itertools
import json
import os
import pathlib
import pkgutil
import sys
import tempfile
from unittest import mock

import torch

from bench.models import stand_ins
from bench.models.shapes import MODELS
from pallas_kernels import dispatch
from pallas_kernels.bridge import dispatch as bridge_dispatch
from pallas_kernels.bridge.vllm import plugin
from pallas_kernels.bridge.vllm.common import vllm
from pallas_kernels.indexer import scratch
from tests.bridge import interpreted_triton
from tests.support import DEVICE, ON_GPU, SMALL_SLAB, TINY_GPU, recording_kernels

LAYER, CONTEXT, REQUESTS, TOKENS = "model.layers.0.attention", 3072, 8, 4096


def _allow_a_cpu():
    """Under a platform that is not CUDA's, vLLM's layers call their Triton kernels."""
    platforms = vllm("platforms")

    class Host(platforms.interface.UnspecifiedPlatform):
        device_type, dispatch_key = DEVICE, DEVICE.upper()
        current_device, num_compute_units = staticmethod(lambda: DEVICE), staticmethod(lambda *_: 2)

    platforms.current_platform, vllm("utils.torch_utils").PIN_MEMORY = Host(), False
    dispatch.forced_target.set(dispatch.Target(TINY_GPU, interpreted=True))
    scratch.MOST_ROWS, kernels = SMALL_SLAB, vllm("third_party.flash_linear_attention.ops").__name__
    interpreted_triton.mend(*(name for name in sys.modules if name.startswith(f"{kernels}.")))
    interpreted_triton.count_in_tensors(f"{kernels}.chunk_delta_h")


class Worker:
    def __init__(self, model, changes, drafts=0, **settings):
        os.environ["PALLAS_KERNELS_VLLM"] = "1" if ON_GPU else "fp8,kda,gdn"
        stand_ins.install(stand_ins.OF_GRAMMARS)
        pkgutil.resolve_name("triton.runtime.autotuner.Autotuner")._bench = lambda *_, **__: [0]  # It takes the first.
        if not ON_GPU:
            _allow_a_cpu()
        torch.manual_seed(0)
        self._stack = contextlib.ExitStack()
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        config = MODELS[model].config | dict(vocab_size=256, hidden_size=256) | changes
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        stand_ins.register_with_vllm(config["architectures"])
        settings |= dict(skip_tokenizer_init=True, enforce_eager=True, max_model_len=CONTEXT, max_num_seqs=REQUESTS)
        settings |= dict(max_num_batched_tokens=TOKENS)
        settings |= {} if ON_GPU else dict(additional_config=dict(gdn_prefill_backend="triton"))
        settings |= dict(speculative_config=dict(method="ngram", num_speculative_tokens=drafts)) if drafts else {}
        self.vllm_config = vllm("engine.arg_utils").EngineArgs(folder, **settings).create_engine_config()
        self._stack.enter_context(vllm("config").set_current_vllm_config(self.vllm_config))
        self._wrapper = vllm("v1.worker.worker_base").WorkerWrapperBase()
        self._wrapper.vllm_config, self._wrapper.worker = self.vllm_config, self
        self._wrapper.init_device()

    def init_device(self):
        meeting = f"file://{self.vllm_config.model_config.model}/meeting"
        vllm("distributed").init_distributed_environment(1, 0, meeting, 0, "gloo")
        vllm("distributed").ensure_model_parallel_initialized(1, 1)
        vllm("v1.worker.workspace").init_workspace_manager(torch.device(DEVICE))

    def compile_or_warm_up_model(self):
        pass

    def get_ready(self):
        with recording_kernels() as self._warm:
            self._wrapper.compile_or_warm_up_model()

    def calls(self):
        """From the report that an operator gets."""
        return self._wrapper.pallas_kernels()["calls"]

    @contextlib.contextmanager
    def building(self):
        as_on_a_gpu = mock.patch.object(type(vllm("platforms").current_platform), "is_cuda_alike", lambda _: True)
        with torch.device(DEVICE), vllm("utils.torch_utils").set_default_torch_dtype(torch.bfloat16), as_on_a_gpu:
            yield

    def pretending_cuda(self):
        """vLLM's Triton launchers insist on CUDA tensors."""
        return contextlib.nullcontext() if ON_GPU else mock.patch.object(torch.Tensor, "is_cuda", True)

    @contextlib.contextmanager
    def without_plugin(self):
        with mock.patch.object(plugin._applied(), "obstacle", "a test"), self.pretending_cuda():
            yield

    @contextlib.contextmanager
    def planning_no_new_kernel(self):
        with recording_kernels() as used, bridge_dispatch.planning():
            yield
        assert used and used <= self._warm, [x.description for x in used - self._warm]

    def replayed(self, run):
        """On a GPU: a function that replays a graph of `run`, and returns what that returned."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
            result = run()
        return lambda: graph.replay() or result

    def requests(self, table, contexts, counts, **more):
        """Each has `counts` new tokens, the last of `contexts`."""
        starts, ends = (torch.tensor(x, dtype=torch.int32) for x in ([0, *itertools.accumulate(counts)], contexts))
        return vllm("v1.attention.backend").CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            seq_lens=ends.to(DEVICE),
            seq_lens_cpu_upper_bound=ends,
            num_reqs=len(counts),
            num_actual_tokens=sum(counts),
            max_query_len=max(counts),
            max_seq_len=max(contexts),
            block_table_tensor=table[: len(counts)],
            is_prefilling=ends == starts.diff(),
            **dict(slot_mapping=table.new_zeros(sum(counts), dtype=torch.int64)) | more,
        )

    @contextlib.contextmanager
    def step(self, metadata):
        with torch.inference_mode(), vllm("forward_context").set_forward_context(metadata, self.vllm_config):
            yield
