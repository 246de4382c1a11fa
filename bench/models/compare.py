"""Turns what the servers of one model wrote into a record, and says what is wrong with it."""

import math
from collections.abc import Iterator
from typing import Any

from bench.models.shapes import MODELS

type Record = dict[str, Any]
type Answer = dict[str, Any]
"""Its `tokens`, and at each place the log-probabilities of the `best` few."""

TOLERANCE = 2**-4
"""For the root mean square change of a log-probability. The best logits lie between 2 and 8, where BF16's steps are
2^-6 and 2^-5. A right kernel that rounds in other places moves each by a step or two."""
LEAST_SHARES = dict(bytes=1.0, rows=1.0, picks=0.999, candidates=0.97)
"""What an audit must find, by what it counts."""
_BY_CHOICE = "to be the faster"
"""How an adapter's reason ends where it was measured to lose."""
_LEAST_INDEXER_PICKS = 0.97
"""BF16 scores tie at the cut, and SGLang breaks ties as it likes. `rows` shows that the other picks are as good."""


def _same_tokens(want: Answer, got: Answer) -> int:
    differing = (place for place, (a, b) in enumerate(zip(want["tokens"], got["tokens"], strict=True)) if a != b)
    return next(differing, len(want["tokens"]))


def _changes(want: Answer, got: Answer) -> Iterator[float]:
    """Up to and including the first token that differs, after which the two have other contexts."""
    for a, b in zip(want["best"][: _same_tokens(want, got) + 1], got["best"], strict=False):
        # A token that has dropped out of the best few has fallen at least to the last of them.
        yield from (b.get(token, min(*b.values(), p)) - p for token, p in a.items())


def outputs(want: list[Answer], got: list[Answer]) -> dict[str, float]:
    pairs = list(zip(want, got, strict=True))
    changes = [x for pair in pairs for x in _changes(*pair)]
    return dict(
        change=math.sqrt(sum(x * x for x in changes) / len(changes)),
        same_tokens=sum(_same_tokens(*pair) for pair in pairs),
        tokens=sum(len(x["tokens"]) for x in want),
    )


def times(off: dict[str, float], on: dict[str, float]) -> dict[str, float]:
    """From each kernel's microseconds. A kernel that both runs launch counts as replaced in neither."""
    only = [sum(us for kernel, us in a.items() if kernel not in b) for a, b in ((off, on), (on, off))]
    sums = dict(off=sum(off.values()), on=sum(on.values()), replaced=only[0], ours=only[1])
    return {name: round(us, 1) for name, us in sums.items()}


def record(model: str, variant: str, results: dict[str, Record]) -> Record:
    """`results` has each mode's, or its `error`."""
    head = dict(model=model, variant=variant, context=MODELS[model].variants[variant].context)
    if errors := {mode: x["error"] for mode, x in results.items() if "error" in x}:
        return head | dict(errors=errors)
    off, on = results["off"], results["on"]
    return head | dict(
        stand_ins=off["stand_ins"],
        plugin=on["plugin"],
        times={case: times(kernels, on["kernels"][case]) for case, kernels in off["kernels"].items()},
        outputs={
            mode: outputs(off["answers"], results[mode]["answers"]) for mode in ("on", "broken") if mode in results
        },
        tokens_per_step=sum(len(x["tokens"]) for x in on["answers"]) / sum(x["steps"] for x in on["answers"]),
        cached_tokens=sum(x["cached"] for x in on["answers"]),
        audit=results.get("audited", {}).get("audit") or {},
    )


def least_share(what: str) -> float:
    is_indexers = what.startswith("indexer.") and what.endswith("picks")
    return _LEAST_INDEXER_PICKS if is_indexers else LEAST_SHARES[what.split()[-1]]


def faults_in_serving(x: Record) -> Iterator[str]:
    if "errors" in x:
        yield from (f"the server failed with the plugin {mode}: {error}" for mode, error in x["errors"].items())
        return
    calls, hooks = x["plugin"]["calls"] if x["plugin"] else {}, MODELS[x["model"]].variants[x["variant"]].hooks
    yield from (f"{name} served nothing" for name in hooks if not calls.get(name, {}).get("served"))
    for name, tally in calls.items():
        yield from (f"{name} handed back: {why}" for why in tally["handed_back"] if not why.endswith(_BY_CHOICE))
    if x["plugin"] and x["plugin"]["compiled_in_traffic"]:
        yield f"{x['plugin']['compiled_in_traffic']} kernels were compiled in traffic"
    if not x["cached_tokens"]:
        yield "no prompt went on from the prefix cache"


def faults(x: Record) -> Iterator[str]:
    yield from faults_in_serving(x)
    if "errors" in x:
        return
    model = MODELS[x["model"]]
    if "broken" in model.checks:
        if not x["outputs"]["on"]["change"] <= TOLERANCE:
            yield "the outputs differ"
        if x["outputs"]["broken"]["change"] <= TOLERANCE:
            yield "a planted fault went unnoticed"
    for name in model.variants[x["variant"]].hooks if "audited" in model.checks else ():
        if not any(total for what, (_, total) in x["audit"].items() if what.split()[0] == name):
            yield f"{name} was never audited"
    for what, (agreed, total) in x["audit"].items():
        if agreed < least_share(what) * total:
            yield f"only {agreed} of {total} {what} agree"
