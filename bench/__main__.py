"""Checks each answer, then times the kernels beside SGLang (if it can be imported), torch, plain XLA and the floor."""

import argparse
import json
import os
import pathlib
import re

from rich.console import Console
from rich.progress import Progress

from bench import cases, chart, command, descriptors, peers, report, runner
from bench.blocks import ranks
from bench.indexer import serving, startup


def _arguments() -> argparse.Namespace:
    parser = command.parser("bench", __doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="the cases to run; --list shows their names")
    parser.add_argument("--update", action="store_true", help="with --only, revise saved results of the same source")
    parser.add_argument("--list", action="store_true", help="name the cases and stop")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 14), help="processes that compile")
    parser.add_argument("--redraw", metavar="JSON", type=pathlib.Path, help="report on saved results; needs no GPU")
    parser.add_argument("--ranks", type=int, choices=(1, 2, 4, 8), help="time the split block indexer on so many GPUs")
    parser.add_argument("--startup", action="store_true", help="time a first step with an empty and a full cache")
    parser.add_argument("--serving", action="store_true", help="what changing shapes cost an eager caller")
    parser.add_argument("--descriptors", action="store_true", help="what a TMA descriptor costs the host")
    return parser.parse_args()


def _measure(selected: list[cases.Key], jobs: int, console: Console) -> report.Results:
    command.need_a_gpu()
    if not peers.available():
        console.print("SGLang cannot be imported, so its kernels are left out.")
    with Progress(console=console) as progress:
        bars = {stage: progress.add_task(stage, total=len(selected)) for stage in runner.STAGES}
        records = runner.run(selected, jobs, lambda stage: progress.advance(bars[stage]))
    return {"machine": command.machine(*peers.PACKAGES), "records": records}


def main() -> None:
    arguments, console = _arguments(), Console()
    if arguments.startup:
        startup.run()
        return
    if arguments.serving:
        serving.run()
        return
    if arguments.descriptors:
        descriptors.run()
        return
    if arguments.ranks:
        ranks.run(arguments.ranks)
        return
    selected = [key for key in cases.all_cases() if re.search(arguments.only, cases.name(key))]
    if not selected:
        raise SystemExit(f"--only {arguments.only!r} matches no case; --list shows their names.")
    if arguments.list:
        print("\n".join(map(cases.name, selected)))
        return
    if arguments.redraw:
        results, stem = json.loads(arguments.redraw.read_text()), arguments.redraw.stem
    else:
        results = _measure(selected, arguments.jobs, console)
        stem = f"kernels-{command.card(results['machine'])}"
        saved = arguments.out / f"{stem}.json"
        earlier = json.loads(saved.read_text()) if arguments.update and saved.exists() else None
        if earlier and earlier["machine"].get("source") == results["machine"]["source"]:
            results = report.merged(earlier, results, cases.all_cases())
        elif arguments.only:  # A part must not replace a whole run, nor join one of other code.
            stem += "-part"
    command.save(arguments.out, stem, json=report.as_json(results), md=report.as_markdown(results))
    chart.draw(results, arguments.out / f"{stem}.svg")


if __name__ == "__main__":
    main()
