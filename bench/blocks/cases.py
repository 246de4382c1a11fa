"""The cases of the block indexer on one GPU, and SGLang 1.0.1's kernels for them."""

import dataclasses
import functools
from typing import Any

import torch

import pallas_kernels as pk
from bench import peers
from bench.task import Call, Case, Task
from pallas_kernels import bridge

BLOCK, K, MODEL_HEADS = 128, 16, 4
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


@dataclasses.dataclass(frozen=True)
class Layer:
    """Both tables describe the same slots."""

    q: Any
    keys: Any
    pages: pk.PageTable
    tokens: pk.TokenTable
    lengths: Any

    def arguments(self, tokens: bool = False) -> tuple[Any, Any, Any, Any]:
        return self.q, self.keys, self.tokens if tokens else self.pages, self.lengths


def layer(keys: str, heads: int, batch: int, context: int, drafts: int = 1) -> Layer:
    """Shuffled pages of normal values, rounded so that every contender must choose exactly the same blocks."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16).normal_(std=4).round_().clamp_(-15, 15).div_(4)

    blocks = -(-context // BLOCK)
    with torch.device("cuda"):
        pages, row = torch.randperm(batch * blocks, dtype=torch.int32).view(batch, blocks), torch.arange(batch * drafts)
        slots = (pages[..., None] * BLOCK + torch.arange(BLOCK, dtype=torch.int32)).flatten(1)
        return Layer(
            normal(len(row), heads, 128),
            normal(batch * blocks * BLOCK, 1, 128).to(DTYPES[keys]),
            pk.PageTable(pages, BLOCK, row // drafts),
            pk.TokenTable(slots, row // drafts),
            (context - drafts + 1 + row % drafts).int(),
        )


def _peer_arguments(x: Layer) -> dict[str, Any]:
    table = dict(req_to_token=x.tokens.slots, slot_ids=x.tokens.requests, max_seqlen=x.tokens.slots.shape[1])
    return dict(k_cache=x.keys, seq_lens=x.lengths, init_blocks=0, local_blocks=1, **table)


def _peer_select(x: Layer) -> Any:
    return peers.module("minimax_sparse.decode.flash_with_topk_idx").flash_decode_with_topk_idx(
        q=x.q, sink=None, v_cache=None, block_size=BLOCK, topk=K, score_type="max", disable_index_value=True,
        page_size=BLOCK, **_peer_arguments(x),
    )[1]  # fmt: skip


def _peer_verify(x: Layer, drafts: int) -> Any:
    return peers.module("minimax_sparse.decode.verify_topk_idx").verify_topk_idx(
        q=x.q, num_draft=drafts, block_size=BLOCK, topk=K, sm_scale=None, q_scale=None, k_scale=None, page_size=BLOCK,
        **_peer_arguments(x),
    )  # fmt: skip


def _least_bytes(keys: str, batch: int, context: int) -> int:
    return batch * context * 128 * DTYPES[keys].itemsize


def select(keys: str, heads: int, context: int, batch: int, drafts: int = 1) -> Case:
    def check(x: Layer, _: str, got: torch.Tensor) -> bool:
        return torch.equal(got, bridge.select_blocks(*x.arguments(), implementation="xla"))

    graphed: dict[str, Call] = {
        "ours": lambda x: bridge.select_blocks(*x.arguments(), rows_per_request=drafts),
        "ours, token table": lambda x: bridge.select_blocks(*x.arguments(tokens=True), rows_per_request=drafts),
        "sglang": _peer_select,
    }
    if drafts > 1:
        graphed["sglang, verify_topk_idx"] = functools.partial(_peer_verify, drafts=drafts)
    task = Task(_least_bytes(keys, batch, context), graphed, check)
    return functools.partial(layer, keys, heads, batch, context, drafts), {"blocks": task}


def one_rank(keys: str, context: int, world: int, batch: int) -> Case:
    """The three kernels of the last rank, with no collective. The merge is given that rank's own candidates."""
    place: dict[str, Any] = dict(rank=world - 1, world=world, replicas=world // MODEL_HEADS)

    def make() -> tuple[Layer, torch.Tensor]:
        x = layer(keys, MODEL_HEADS, batch, context)
        gathered = x.q.transpose(0, 1).repeat_interleave(place["replicas"], 0)[:, :, None].contiguous()
        return dataclasses.replace(x, q=gathered), torch.randint(1, 2**48, (world, world, batch, K), device="cuda")

    def ours(inputs: tuple[Layer, Any], **options: Any) -> torch.Tensor:
        x = inputs[0]
        scores = bridge.block_scores(x.q, x.keys, x.pages, x.lengths, skip_up_to=K, **place, **options)
        candidates = bridge.local_best_blocks(scores, **place, **options)
        bridge.merge_best_blocks(candidates, **options)
        return candidates[:, 0, :, :, 1]

    def peer(inputs: tuple[Layer, Any]) -> Any:
        (x, received), steps = inputs, peers.module("minimax_sparse.decode.indexer_cp")
        arguments = _peer_arguments(x) | dict(rank=world - 1, sm_scale=128**-0.5, k_scale=1.0)
        scores = steps.score_local_blocks(x.q[:, :, 0], **arguments)
        candidates = steps.select_local_candidates(scores, x.lengths, world - 1, arguments["max_seqlen"])
        steps.merge_candidates(received, world - 1)
        return candidates

    def check(inputs: Any, name: str, got: torch.Tensor) -> bool:
        ids = got if name == "ours" else (65535 - got % 65536).sort().values.int()
        return torch.equal(ids, ours(inputs, implementation="xla"))

    task = Task(_least_bytes(keys, batch, context) / world, {"ours": ours, "sglang": peer}, check)
    return make, {"blocks, one rank": task}
