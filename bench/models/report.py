"""The model benchmark's results as Markdown tables."""

from collections.abc import Iterable, Iterator
from typing import Any

from bench.models import compare, soak
from bench.models.compare import Record
from bench.models.shapes import MODELS


def page(title: str, machine: dict[str, str], *parts: str) -> str:
    versions = ", ".join(f"{name} {value}" for name, value in machine.items())
    return "\n\n".join([f"# {title}", versions, *parts]) + "\n"


def table(head: str, rows: Iterable[Iterable[Any]]) -> str:
    lines = [head.split(", "), ["---"] * len(head.split(", ")), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


def _times(records: list[Record], phase: str) -> Iterator[list[Any]]:
    for x in records:
        for case, us in x["times"].items():
            kind, requests = case.split("-")
            if kind == phase:
                whole = f"{us['off']:,.0f}", f"{us['on']:,.0f}", f"{us['off'] / us['on']:.2f}x"
                part = f"{us['replaced']:,.0f} ({us['replaced'] / us['off']:.0%})", f"{us['ours']:,.0f}"
                yield [x["model"], x["variant"], f"{requests} x {x['context']:,}", *whole, *part]


def _outputs(x: Record) -> list[Any]:
    on, broken = x["outputs"]["on"], x["outputs"].get("broken")
    changes = f"{on['change']:.3f}", f"{broken['change']:.3f}" if broken else ""
    return [x["model"], x["variant"], f"{on['same_tokens']} of {on['tokens']}", *changes, f"{x['tokens_per_step']:.2f}"]


def _calls(x: Record) -> list[Any]:
    calls = x["plugin"]["calls"]
    served = "; ".join(f"{name} {tally['served']}" for name, tally in calls.items())
    handed_back = sum(sum(tally["handed_back"].values()) for tally in calls.values())
    return [x["model"], x["variant"], served, handed_back, x["plugin"]["kernels"], x["plugin"]["compiled_in_traffic"]]


def _audits(records: list[Record]) -> Iterator[list[Any]]:
    for x in records:
        for what, (agreed, total) in sorted(x["audit"].items()):
            if total:
                yield [x["model"], x["variant"], what, f"{total:,}", f"{total - agreed:,}", f"{agreed / total:.3%}"]


def _soaked(x: Record) -> list[Any]:
    counts = [f"{x[name]:,}" for name in ("requests", "tokens", "cached_tokens")]
    memory = [f"{x['memory'][kind]:,} ({mib:+})" for kind, mib in x["growth"].items()]
    return [x["model"], x["variant"], *counts, *memory]


def faults(records: list[Record], *, soaked: bool = False) -> list[str]:
    find = soak.faults if soaked else compare.faults
    return [f"{x['model']}, {x['variant']}: {fault}" for x in records for fault in find(x)]


def _comparisons(ran: list[Record]) -> dict[str, str]:
    times = "model, variant, requests x tokens, off, on, speed-up, replaced kernels, ours"
    return {
        "A step, in microseconds of GPU time": table(times, _times(ran, "step")),
        "A whole prefill, likewise": table(times, _times(ran, "prefill")),
        "Outputs against the plugin off": table(
            "model, variant, same tokens, change, change with a planted fault, tokens a step", map(_outputs, ran)
        ),
        "Selections against the engine's": table("model, variant, what, compared, different, the same", _audits(ran)),
    }


def _memory(ran: list[Record]) -> dict[str, str]:
    head = f"model, variant, requests, prompt tokens, from the prefix cache, {', '.join(soak.MOST_GROWTH)}"
    return {"Memory in MiB, and its growth in the last third": table(head, map(_soaked, ran))}


def as_markdown(title: str, machine: dict[str, str], records: list[Record], *, soaked: bool = False) -> str:
    ran = [x for x in records if x.get("plugin")]
    models = [(name, MODELS[name].shape) for name in dict.fromkeys(x["model"] for x in ran)]
    sections = {
        "Models": table("model, shape", models),
        **(_memory if soaked else _comparisons)(ran),
        "Calls": table("model, variant, served, handed back, kernels, compiled in traffic", map(_calls, ran)),
        "Stood in for": ", ".join(dict.fromkeys(name for x in ran for name in x["stand_ins"])) or "Nothing.",
        "Faults": "\n".join(f"- {fault}" for fault in faults(records, soaked=soaked)) or "None.",
    }
    return page(title, machine, *(f"## {heading}\n\n{text}" for heading, text in sections.items()))
