"""The model benchmark's results as Markdown tables."""

from collections.abc import Iterable, Iterator
from typing import Any

from bench.models import compare
from bench.models.compare import Record
from bench.models.shapes import MODELS


def line(machine: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items())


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


def faults(records: list[Record]) -> list[str]:
    return [f"{x['model']}, {x['variant']}: {fault}" for x in records for fault in compare.faults(x)]


def as_markdown(machine: dict[str, str], records: list[Record]) -> str:
    ran = [x for x in records if x.get("plugin")]
    times = "model, variant, requests x tokens, off, on, speed-up, replaced kernels, ours"
    sections = {
        "Models": table(
            "model, shape", [(name, MODELS[name].shape) for name in dict.fromkeys(x["model"] for x in ran)]
        ),
        "A step, in microseconds of GPU time": table(times, _times(ran, "step")),
        "A whole prefill, likewise": table(times, _times(ran, "prefill")),
        "Outputs against the plugin off": table(
            "model, variant, same tokens, change, change with a planted fault, tokens a step", map(_outputs, ran)
        ),
        "Selections against SGLang's": table("model, variant, what, compared, different, the same", _audits(ran)),
        "Calls": table("model, variant, served, handed back, kernels, compiled in traffic", map(_calls, ran)),
        "Stood in for": ", ".join(dict.fromkeys(name for x in ran for name in x["stand_ins"])) or "Nothing.",
        "Faults": "\n".join(f"- {fault}" for fault in faults(records)) or "None.",
    }
    head = f"# Whole models in SGLang\n\n{line(machine)}"
    return "\n\n".join([head, *(f"## {title}\n\n{text}" for title, text in sections.items())]) + "\n"
