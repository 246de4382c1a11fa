"""The indexer, through vLLM's layer and its torch op. vLLM's own needs a GPU, so torch is the judge."""

import dataclasses
from unittest import mock

import torch

from pallas_kernels.bridge.vllm.common import vllm
from tests.bridge.vllm.worker import CONTEXT, LAYER, REQUESTS, TOKENS, Worker
from tests.support import DEVICE, ON_GPU

_PAGE, _HEADS, _K = 64, 32, 16
_PAGES = CONTEXT // _PAGE


def _whole(*shape):
    """Small integers, whose scores are exact."""
    return torch.randint(-2, 3, shape, device=DEVICE).float()


class Indexer:
    def __init__(self, drafts, ratio=1):
        """A key stands for `ratio` tokens."""
        worker = Worker("glm-5", dict(index_topk=_K), drafts, block_size=ratio * _PAGE, enable_prefix_caching=False)
        config, self.out = worker.vllm_config, torch.zeros(TOKENS, _K, dtype=torch.int32, device=DEVICE)
        module = vllm("model_executor.layers.sparse_attn_indexer")
        with worker.building(), mock.patch.object(module, "has_deep_gemm", lambda: True):
            cache = vllm("model_executor.models.deepseek_v2").DeepseekV32IndexerCache
            cache = cache(132, torch.uint8, LAYER, config.cache_config)
            self.layer = module.SparseAttnIndexer(cache, 128, "ue8m0", _K, 128, CONTEXT, 4 * CONTEXT, self.out)
        padded = torch.full((1 + REQUESTS * _PAGES, 2, _PAGE, 132), 255, dtype=torch.uint8, device=DEVICE)
        cache.bind_kv_cache(padded[:, 1:])
        spec, builder = cache.get_kv_cache_config(config).spec, cache.get_attn_backend().get_builder_cls()
        spec, self.ratio = dataclasses.replace(spec, tokens_per_state=ratio), ratio
        self.builder = builder(spec, [LAYER], config, torch.device(DEVICE), block_table_width=_PAGES)
        self.table = (1 + torch.randperm(REQUESTS * _PAGES).view(REQUESTS, -1)).int().to(DEVICE)
        self.worker, self.keys = worker, _whole(REQUESTS, CONTEXT, 128)

    def prepare(self, contexts, counts):
        """Returns a function that runs the step, with two rows of padding, and one that gives the right selections."""
        places = [
            (line, end - n + i) for line, (end, n) in enumerate(zip(contexts, counts, strict=True)) for i in range(n)
        ]
        (lines, positions), rows = torch.tensor(places, device=DEVICE).T, len(places) + 2
        slots = self.table[lines, positions // _PAGE].long() * _PAGE + positions % _PAGE
        batch = self.builder.build(0, self.worker.requests(self.table, contexts, counts, slot_mapping=slots))
        q, weights, keys = _whole(rows, _HEADS, 128), _whole(rows, _HEADS), _whole(rows, 128)
        keys[:-2] = self.keys[lines, positions // self.ratio]

        def run():
            self.out.zero_()
            with self.worker.step({LAYER: batch}):
                self.layer.forward_cuda(keys, q.to(torch.float8_e4m3fn), keys.bfloat16(), weights)
            return self.out[:rows]

        def expected():
            for row, (line, position) in enumerate(places):
                scores = weights[row] @ (q[row] @ self.keys[line, : (position + 1) // self.ratio].T).relu()
                best = scores.argsort(descending=True, stable=True)[:_K].sort().values.tolist()
                yield best + [-1] * (_K - len(best))
            yield from [[-1] * _K] * 2

        self.batch = batch
        return run, expected

    def compare(self, contexts, counts):
        run, expected = self.prepare(contexts, counts)
        assert run().tolist() == list(expected())
        if ON_GPU and not self.batch.num_prefills:
            assert self.worker.replayed(run)().tolist() == list(expected())

    def warm_up(self, *batches):
        self.worker.get_ready()
        for contexts, counts in ([900] * 8, [1] * 8), ([9], [1]), ([50, CONTEXT, 700], [1, CONTEXT, 7]), *batches:
            run, _ = self.prepare(contexts, counts)
            with self.worker.planning_no_new_kernel():
                run()
        assert not self.worker.calls()["fp8.indexer"]["handed_back"]


def with_one_draft():
    """Drafts share their request's line of the table."""
    indexer = Indexer(drafts=1)
    indexer.compare([66, 5], [66, 5])
    indexer.compare([68, 7, 3], [2, 2, 3])
    indexer.compare([69, 8], [1, 1])
    indexer.warm_up(([900] * 5, [2] * 5))


def with_two_drafts():
    """Each has a line of its own, and a prefill is cut into chunks."""
    indexer = Indexer(drafts=2)
    with mock.patch.object(indexer.builder, "max_prefill_buffer_size", 22):
        indexer.compare([20, 5], [20, 5])
    assert len(indexer.batch.prefill.chunks) == 2
    indexer.compare([23, 8], [3, 3])
    indexer.compare([24, 11], [1, 3])
    indexer.warm_up(([900] * 5, [3] * 5), ([900] * 5, [2] * 5))


def compressed():
    """As in DeepSeek-V4, where a short request has no keys. A piecewise graph must break for our code too."""
    indexer = Indexer(drafts=0, ratio=4)
    indexer.compare([3, 71, 9, 2], [3, 71, 9, 2])
    run, expected = indexer.prepare([4, 72], [1, 1])
    graphs, capture = vllm("compilation.breakable_cudagraph"), mock.Mock(_capturing=True)
    capture.add_eager.side_effect = lambda replay: indexer.out
    graphs._weak_ref_capture_arg = lambda x: x
    with mock.patch.object(graphs.BreakableCUDAGraphCapture, "current", lambda: capture):
        assert not run().any()
    with indexer.worker.step({LAYER: indexer.batch}):
        assert capture.add_eager.call_args.args[0]()[:4].tolist() == list(expected())
    indexer.warm_up()
