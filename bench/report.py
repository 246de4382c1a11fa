"""Results as JSON and as Markdown tables."""

import json
import statistics
from typing import Any

from bench.timing import PEAK_TFLOPS

type Record = dict[str, Any]
"""`group`, `params`, `task`, `floor_us`, `us` by contender, and the `host_us` of our torch call outside a graph.

Some have our `tflops`, and our `scratch_mib` by framework.
"""

type Results = dict[str, Any]
"""`records`, and `machine`: the GPU, the date, the digest of our source, and versions."""


_ORIGINALS = {"torch": "ours", "xla": "ours, jax"}
"""And the drop-in for each."""


def best_peer(record: Record) -> float | None:
    """The fastest time that is not ours."""
    return min((us for name, us in record["us"].items() if not name.startswith("ours")), default=None)


def speedup(record: Record) -> float | None:
    peer = best_peer(record)
    return peer and peer / record["us"]["ours"]


def merged(saved: Results, new: Results, order: list[tuple[str, Any]]) -> Results:
    """The new records, and the saved ones of other cases, sorted by the `order` of their groups and parameters."""

    def by_case(results: Results, case: tuple[str, Any]) -> list[Record]:
        return [record for record in results["records"] if (record["group"], record["params"]) == case]

    return new | {"records": [record for case in order for record in by_case(new, case) or by_case(saved, case)]}


def as_json(results: Results) -> str:
    """With a line for each record, so that two runs can be compared with `diff`."""
    records = ",\n".join(map(json.dumps, results["records"]))
    return f'{{"machine": {json.dumps(results["machine"])},\n"records": [\n{records}\n]}}\n'


def _extras(record: Record, section: list[Record]) -> dict[str, Any]:
    extras = {f"scratch MiB, {name}": size for name, size in record.get("scratch_mib", {}).items()}
    if record["task"] == "growth":
        usual = next(x for x in section if x["params"]["op"] == record["params"]["op"])
        work, time = record["floor_us"] / usual["floor_us"], record["us"]["ours"] / usual["us"]["ours"]
        return {"work": f"{work:.1f}x", "time": f"{time:.1f}x"} | extras
    if record["task"] == "sorted top-k":
        return {f"over {peer}": f"{record['us'][peer] / record['us'][ours]:.1f}x" for peer, ours in _ORIGINALS.items()}
    if record["task"] == "cliffs":
        return {"awkward / ordinary": f"{record['us']['ours'] / record['us']['ours, ordinary']:.2f}x"}
    return ({"our TFLOP/s": record["tflops"]} if "tflops" in record else {}) | extras


def _table(records: list[Record]) -> list[str]:
    names = sorted({name for record in records for name in record["us"]}, key=lambda x: (not x.startswith("ours"), x))
    has_peers = any(map(best_peer, records))
    rows = [[*records[0]["params"], "floor", *names, *_extras(records[0], records), *["speed-up"] * has_peers]]
    for record in records:
        times = [f"{record['us'][name]:.1f}" if name in record["us"] else "" for name in names]
        ratio = f"{gain:.2f}x" if (gain := speedup(record)) else ""
        cells = [*record["params"].values(), f"{record['floor_us']:.1f}", *times, *_extras(record, records).values()]
        rows.append([*map(str, cells), *[ratio] * has_peers])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (width - 1) + ":" for width in widths])
    lines = ["| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in rows]
    if gains := [gain for record in records if (gain := speedup(record))]:
        mean = statistics.geometric_mean(gains)
        lines += ["", f"Speed-up: geometric mean {mean:.2f}x, least {min(gains):.2f}x, greatest {max(gains):.2f}x."]
    for peer, ours in _ORIGINALS.items() if records[0]["task"] == "sorted top-k" else ():
        mean = statistics.geometric_mean(record["us"][peer] / record["us"][ours] for record in records)
        lines.append(f"Over {peer}: geometric mean {mean:.1f}x.")
    return lines


def as_markdown(results: Results) -> str:
    sections: dict[str, list[Record]] = {}
    for record in results["records"]:
        title = (
            record["group"]
            if record["group"].startswith(record["task"])
            else f"{record['group']}: {record['task'].removeprefix(record['group'] + ', ')}"
        )
        sections.setdefault(title, []).append(record)
    lines = [
        f"# Microseconds a call on {results['machine']['gpu']}",
        "",
        ", ".join(f"{name} {value}" for name, value in results["machine"].items() if name != "gpu") + ".",
        "Written by `python -m bench`. The speed-up is that of `ours` over the fastest other contender in its row.",
        "The rated dense peaks are "
        + " and ".join(f"{n:,} TFLOP/s in {kind}" for kind, n in PEAK_TFLOPS.items())
        + ".",
    ]
    for title, records in sections.items():
        lines += ["", f"## {title}", "", *_table(records)]
    return "\n".join(lines) + "\n"
