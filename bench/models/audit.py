"""Runs beside the model. After each call of ours it runs the engine's on the same inputs, and counts what agrees.

The counts stay on the device, so the checks are captured in the server's graphs and made again at every replay.
"""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

type Call = Callable[..., Any]

_SAMPLED_ROWS = 16
_ROUNDING = 2**-6
"""Of the sum of a score's terms, without their signs. Each side rounds to BF16 up to three times, in its own places."""
_OUTPUTS = "out_page_indices", "out_raw_indices", "out_indices"


def shared_picks(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """For lists along the last axis, padded with -1: how many picks both have, and how many the longer ones have."""
    ordered, theirs = ours.sort().values.contiguous(), theirs.to(ours.dtype).contiguous()
    nearest = ordered.gather(-1, torch.searchsorted(ordered, theirs).clamp_max(ours.shape[-1] - 1))
    return ((nearest == theirs) & (theirs >= 0)).sum(), (ours >= 0).sum(-1).maximum((theirs >= 0).sum(-1)).sum()


def close_rows(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Of attention's rows: those that agree but for rounding, and all. SGLang may leave NaN in padding."""
    a, b = (x.flatten(1).float() for x in (ours, theirs))
    counts = b.isfinite().all(1)
    return (counts & ((a - b).norm(dim=1) <= _ROUNDING * b.norm(dim=1))).sum(), counts.sum()


@functools.cache
def _uploaded(table: Tensor, device: torch.device) -> Tensor:
    """SGLang's pool would upload its table of FP4 values at every call, which no graph can capture."""
    return table.to(device)


def equally_good_rows(layer: Any, inputs: Any, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Of some rows of an indexer layer: those whose picks score the same, rank for rank, but for rounding; and all.

    Picks are slots in decode, and positions in prefill.
    """
    count, ratio, indexer = len(inputs.positions), inputs.compress_ratio, inputs.indexer
    rows = torch.arange(count - 1, -1, -(count // _SAMPLED_ROWS or 1), device=ours.device)
    q = indexer.queries(inputs.q_lora, inputs.freqs_cis[inputs.positions])[rows].float()
    weights = indexer.head_weights(inputs.x)[rows].float()
    picks = torch.stack([ours[rows], theirs[rows]]).long()
    slots = picks.clamp_min(0)
    if hasattr(inputs, "out_raw_indices"):
        slots = layer.req_to_token[inputs.req_rows[rows, None], slots * ratio].long() // ratio
    fp8 = pkgutil.resolve_name("sglang.srt.layers.quantization.fp8")
    with mock.patch.object(fp8, "DSV4_DEQUANT_FP4_TABLE", _uploaded(fp8.DSV4_DEQUANT_FP4_TABLE, q.device)):
        keys = layer.token_to_kv_pool.get_low_ratio_index_k_dequant(inputs.layer_id, slots.flatten())
    terms = (keys.float().view(*slots.shape, -1) @ q.mT).relu() * weights[:, None]
    a, b = terms.sum(-1).where(picks >= 0, -torch.inf).sort().values
    size = terms.abs().sum(-1).where(picks >= 0, 0).amax((0, 2))
    is_good = ((a == b) | ((a - b).abs() <= _ROUNDING * size[:, None])).all(1)
    return is_good.sum(), torch.ones_like(is_good).sum()


def _for_sglang(layer: Any, inputs: Any, blocks: Tensor) -> Any:
    """Our candidates as SGLang's consumers read them, so that both choose among the same."""
    module = pkgutil.resolve_name(type(layer).__module__)
    if hasattr(inputs, "out_raw_indices"):
        width = -(-max(inputs.seq_lens_cpu) // inputs.compress_ratio // layer.block_size)
        return module.BlockIds(blocks[:, : max(width, 1)].contiguous(), inputs.rows_per_request)
    width = min(inputs.paged_metadata.max_compressed_seq_len, layer.req_to_token.shape[1] // inputs.compress_ratio)
    return module.BlockIds(blocks, decode_mask=module.candidate_block_mask(blocks, width, layer.block_size))


@dataclasses.dataclass
class Audit:
    counts: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """By what is compared: how many agreed, and how many there were."""
    _is_engines_turn: bool = False

    def around_hook(self, serve: Call, hook: Any, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Goes round `Hook.__call__`. The model carries on with our results."""
        if self._is_engines_turn:  # Its layers call its kernels, which are hooked too.
            return original(*args, **kwargs)

        def ours(*given: Any) -> Any:
            return serve(hook, original, *given or args, **kwargs)

        def theirs(*given: Any, **options: Any) -> Any:
            self._is_engines_turn = True
            result = original(*given or args, **options or kwargs)
            self._is_engines_turn = False
            return result

        match hook.name.split("."):
            case ["indexer", _]:
                return self._indexer(hook.name, ours, theirs, *args, **kwargs)
            case ["writer", _]:
                return self._writer(hook.name, ours, theirs, args)
            case ["topk", _]:
                given = inspect.signature(hook.adapter).bind(*args, **kwargs).arguments
                return self._in_place(hook.name, ours, theirs, [given.get(name) for name in _OUTPUTS])[0]
            case ["fp8", "indexer"]:  # vLLM's, which stores the same keys again.
                given = inspect.signature(hook.adapter).bind(*args, **kwargs).arguments
                picks = given["topk_indices_buffer"][: len(given["hidden_states"])]
                return self._in_place(hook.name, ours, theirs, [picks])[0]
            case ["fp8", "compressed"]:  # Its keys are written once.
                core, again = args[0].forward_metadata.core_metadata, kwargs | dict(skip_compressor=True)
                again |= dict(enable_multi_stream=False, q_lora_ready=None)
                outputs = [core.c4_sparse_raw_indices, core.c4_sparse_page_indices]
                return self._in_place(hook.name, ours, lambda: theirs(*args, **again), outputs)[0]
            case ["minimax", "decode" | "prefill"]:
                self._count(f"{hook.name} picks", *shared_picks((result := ours())[1], theirs()[1]))
                return result
            case ["attention", _]:
                self._count(f"{hook.name} rows", *close_rows(result := ours(), theirs()))
                return result
            case ["minimax", "verify"] | ["fp8", _]:
                picks = (result := ours()).clone()
                self._count(f"{hook.name} picks", *shared_picks(picks, theirs()))
                return result.copy_(picks)
        return ours()

    @torch.inference_mode()  # SGLang runs some steps in this mode and some not, and only in it can all add to a count.
    def _count(self, what: str, agreed: Tensor, total: Tensor) -> None:
        if what not in self.counts:  # SGLang runs a step before it captures it, so this is never in a graph.
            self.counts[what] = agreed.new_zeros(2)
        self.counts[what] += torch.stack([agreed, total])

    def _in_place(self, name: str, ours: Call, theirs: Call, outputs: list[Any]) -> tuple[Any, Tensor, Tensor]:
        """Returns our result, and what each side wrote to the last of the outputs."""
        outputs, result = [x for x in outputs if x is not None], ours()
        our_picks = [x.clone() for x in outputs]
        theirs()
        their_picks = outputs[-1].clone()
        for out, picks in zip(outputs, our_picks, strict=True):
            self._count(f"{name} picks", *shared_picks(picks, out))
            out.copy_(picks)
        return result, our_picks[-1], their_picks

    def _indexer(self, name: str, ours: Call, theirs: Call, layer: Any, inputs: Any, published: Any = None) -> Any:
        rows, results = len(inputs.positions), []
        candidates = [_for_sglang(layer, inputs, published.blocks)] if published else []
        outputs = [x[:rows] for name in _OUTPUTS if (x := getattr(inputs, name, None)) is not None]
        result, *picks = self._in_place(name, ours, lambda: results.append(theirs(layer, inputs, *candidates)), outputs)
        self._count(f"{name} rows", *equally_good_rows(layer, inputs, *picks))
        if result and results[0]:
            self._count(f"{name} candidates", *shared_picks(result.blocks, results[0].blocks))
        return result

    def _writer(self, name: str, ours: Call, theirs: Call, args: tuple[Any, ...]) -> None:
        """The first page takes the keys of padding, which we skip."""
        *others, cache = args
        before = cache.clone()
        theirs(*others, expected := cache.clone())
        ours()
        is_written = ((expected != before) | (cache != before))[1:]
        self._count(f"{name} bytes", (is_written & (cache == expected)[1:]).sum(), is_written.sum())

    def forget_warm_up(self, *_: Any) -> None:
        with torch.inference_mode():
            for count in self.counts.values():
                count.zero_()

    def report(self) -> dict[str, list[int]]:
        return {what: count.tolist() for what, count in self.counts.items()}

    def add_report(self, reply: Any, *_: Any) -> None:
        reply.internal_state["audit"] = self.report()
