"""Awkward calls, each beside an ordinary one that does about the same work."""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from bench import checks, inputs
from bench.inputs import K
from bench.task import Call, Case, Task
from pallas_kernels import bridge

ORDINARY = "ours, ordinary"


def _case(make: Callable[[], Any], least_bytes: float, awkward: Call, ordinary: Call, want: Callable[..., Any]) -> Case:
    """`want(input set, whether the call is the awkward one)`."""

    def check(x: Any, name: str, got: torch.Tensor) -> bool:
        return torch.equal(got, want(x, name == "ours"))

    return make, {"cliffs": Task(least_bytes, {"ours": awkward, ORDINARY: ordinary}, check)}


def _selected(layer: inputs.Layer) -> torch.Tensor:
    return checks.slots(layer, checks.dense_scores(layer))


def _dense(layer: inputs.Layer, **options: Any) -> Any:
    return bridge.select_dense(*layer.arguments(), **options).slots


def _seventeenth_row(context: int) -> Case:
    return _case(
        lambda: [inputs.layer(32, [context], rows, capacity=max(context, inputs.CAPACITY)) for rows in (16, 17)],
        68 * context,
        lambda x: _dense(x[1], rows_per_request=17),
        lambda x: _dense(x[0], rows_per_request=16),
        lambda x, is_awkward: _selected(x[is_awkward]),
    )


def _padded_row_starts() -> Case:
    def make() -> SimpleNamespace:
        starts = torch.tensor([0] + [256] * 256, dtype=torch.int32, device="cuda")
        return SimpleNamespace(layer=inputs.layer(32, [32768], 256, capacity=32768), starts=starts)

    return _case(
        make,
        68 * 32768 * 64,
        lambda x: _dense(x.layer, row_starts=x.starts),
        lambda x: _dense(x.layer, row_starts=x.starts[:2]),
        lambda x, _: _selected(x.layer),
    )


def _lone_rows() -> Case:
    return _case(
        lambda: SimpleNamespace(layer=inputs.layer(32, [32768] * 32), starts=torch.arange(33, device="cuda")),
        68 * 32 * 32768,
        lambda x: _dense(x.layer, row_starts=x.starts),
        lambda x: _dense(x.layer),
        lambda x, _: _selected(x.layer),
    )


def _consumer(requests: int, rows_each: int, context: int) -> Case:
    """Beside the dense layer on the same rows."""
    hint: dict[str, Any] = dict(rows_per_request=rows_each)
    consume: Any = functools.partial(bridge.select_from_candidates, is_sorted=True, **hint)

    def make() -> SimpleNamespace:
        layer = inputs.layer(32, [context] * requests, rows_each, capacity=2 * context)
        blocks = bridge.select_and_publish(*layer.with_new_queries().arguments(), **hint)[1]
        return SimpleNamespace(layer=layer, blocks=blocks)

    return _case(
        make,
        68 * requests * context * max(rows_each // 4, 1),
        lambda x: consume(*x.layer.arguments(), x.blocks).slots,
        lambda x: _dense(x.layer, **hint),
        lambda x, is_awkward: checks.slots(x.layer, checks.dense_scores(x.layer), x.blocks if is_awkward else None),
    )


@dataclasses.dataclass(frozen=True)
class _Rows:
    lengths: list[int]
    width: int
    kind: str = "normal"
    has_starts: bool = False

    def make(self) -> SimpleNamespace:
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device="cuda")
        scores = torch.empty(len(lengths), self.width, device="cuda")
        scores[:, : max(self.lengths)] = inputs.scores(len(lengths), max(self.lengths), self.kind)
        return SimpleNamespace(scores=scores, lengths=lengths, starts=0 * lengths if self.has_starts else None)


def _top_k(awkward: _Rows, ordinary: _Rows) -> Case:
    def call(x: Any) -> torch.Tensor:
        return bridge.top_k(x.scores, K, x.lengths, starts=x.starts)

    def want(both: list[Any], is_awkward: bool) -> torch.Tensor:
        x = both[is_awkward]
        scores = x.scores[:, : int(x.lengths.max())].nan_to_num()
        visible = torch.arange(scores.shape[1], device="cuda") < x.lengths[:, None]
        return checks.stable_top_k(scores.masked_fill(~visible, -torch.inf), K)

    # The floor sets the number of input sets, which must not be many if they are wide.
    least_bytes = 4 * max(sum(awkward.lengths), len(awkward.lengths) * awkward.width // 32)
    return _case(
        lambda: [ordinary.make(), awkward.make()], least_bytes, lambda x: call(x[1]), lambda x: call(x[0]), want
    )


_USUAL = _Rows([32768] * 32, 32768)
_ONE_LONG = _Rows([2000] * 63 + [262144] + [2000] * 64, 262144)
CLIFFS: dict[str, Callable[[], Case]] = {
    "17 rows over 131,072 keys": functools.partial(_seventeenth_row, 131072),
    "17 rows over 2^20 keys": functools.partial(_seventeenth_row, 2**20),
    "padded row_starts": _padded_row_starts,
    "row_starts of lone rows": _lone_rows,
    "consumer, 32 rows over 16,384": functools.partial(_consumer, 32, 1, 16384),
    "consumer, 8 x 6 rows over 16,384": functools.partial(_consumer, 8, 6, 16384),
    "consumer, 8 x 6 rows over 32,768": functools.partial(_consumer, 8, 6, 32768),
    "consumer, 1,024 rows over 8,192": functools.partial(_consumer, 1, 1024, 8192),
    "consumer, 1,024 rows over 24,576": functools.partial(_consumer, 1, 1024, 24576),
    "top-k, short rows of a wide array": functools.partial(
        _top_k, _Rows([2000] * 256, 2**20), _Rows([2000] * 256, 2048)
    ),
    "top-k, one long row among short": functools.partial(_top_k, _ONE_LONG, _Rows([262144], 262144)),
    "top-k with starts": functools.partial(_top_k, dataclasses.replace(_USUAL, has_starts=True), _USUAL),
    "top-k of masked scores": functools.partial(_top_k, dataclasses.replace(_USUAL, kind="masked"), _USUAL),
    "top-k of ReLU scores": functools.partial(_top_k, dataclasses.replace(_USUAL, kind="relu"), _USUAL),
}


def cliff(call: str) -> Case:
    return CLIFFS[call]()
