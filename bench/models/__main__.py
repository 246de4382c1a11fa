"""Starts an engine on small models, with the plugin off and on. Compares their outputs, and times their steps."""

import argparse
import importlib.util
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from bench import command
from bench import report as kernel_report
from bench.models import compare, report, soak
from bench.models.compare import Record
from bench.models.jobs import Job
from bench.models.shapes import ENGINES, MODELS, Mode

type Case = tuple[str, str]
"""A model and its variant."""


def _arguments() -> argparse.Namespace:
    parser = command.parser("bench.models", __doc__)
    parser.add_argument("--engine", choices=ENGINES, default="sglang")
    parser.add_argument("--soak", metavar="ROUNDS", type=int, default=0, help="instead, watch SGLang in mixed traffic")
    parser.add_argument("--only", metavar="REGEX", default="", help="the cases to run, such as 'kimi-linear ring'")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="servers that run at once")
    parser.add_argument("--set", metavar="JSON", type=json.loads, default={}, help="more arguments for every server")
    parser.add_argument("--work", type=pathlib.Path, help="an empty folder in which to keep logs and kernel times")
    arguments = parser.parse_args()
    if arguments.soak and (arguments.soak < 3 or arguments.engine != "sglang"):
        parser.error("--soak takes 3 rounds or more, and only SGLang")
    return arguments


def _cases(engine: str, only: str) -> list[Case]:
    known = [(name, x) for name, model in MODELS.items() for x in model.variants if model.engine == engine]
    cases = [case for case in known if re.search(only, " ".join(case))]
    absent = {name: [x for x in MODELS[name].needs if not importlib.util.find_spec(x)] for name, _ in cases}
    for name, packages in absent.items():
        if packages:
            print(f"{name} is left out: it needs {' and '.join(packages)}.")
    return [case for case in cases if not absent[case[0]]]


def _run(job: Job) -> Record:
    job.path.mkdir(parents=True)
    with open(log := job.path / "log", "w") as file:
        server = [sys.executable, "-m", f"bench.models.{job.model.engine}_server"]
        subprocess.run(server, env=os.environ | job.environment(), stdout=file, stderr=file)
    has_finished = (result := job.path / "result.json").exists()
    print(job.path.name, "has finished" if has_finished else f"has failed; see {log}", flush=True)
    if not has_finished:
        return dict(error=(re.findall(r"^[\w.]*(?:Error|Exception)\b.*", log.read_text(), re.M) or ["see its log"])[0])
    kernels = {x.stem: json.loads(x.read_text()) for x in sorted(job.path.glob("*-*.json"))}
    return json.loads(result.read_text()) | dict(kernels=kernels)


def _records(cases: list[Case], arguments: argparse.Namespace) -> list[Record]:
    work = str((arguments.work or pathlib.Path(tempfile.mkdtemp(prefix="bench-models-"))).resolve())

    def modes(name: str) -> tuple[Mode, ...]:
        return ("soak",) if arguments.soak else ("off", "on", *MODELS[name].checks)

    jobs = [Job(*case, mode, work, arguments.set, arguments.soak) for case in cases for mode in modes(case[0])]
    jobs.sort(key=lambda job: job.is_timed)  # A timed server waits for all that are still starting.
    with ThreadPoolExecutor(arguments.jobs) as threads:
        done = list(zip(jobs, threads.map(_run, jobs), strict=True))
    record = soak.record if arguments.soak else compare.record
    return [
        record(*case, {job.mode: x for job, x in done if (job.model_name, job.variant_name) == case}) for case in cases
    ]


def main() -> None:
    arguments = _arguments()
    engine, soaked = arguments.engine, bool(arguments.soak)
    command.need_a_gpu()
    if not importlib.util.find_spec(engine):
        raise SystemExit(f"The benchmark cannot run: {ENGINES[engine]} is not installed.")
    if not (cases := _cases(engine, arguments.only)):
        raise SystemExit(f"--only {arguments.only!r} matches no case that can run; the models are {', '.join(MODELS)}.")
    records, machine = _records(cases, arguments), command.machine("triton", engine)
    part = "-part" if arguments.only or arguments.set else ""  # A part must not replace a whole run.
    title = f"{'A soak of' if soaked else 'Whole models in'} {ENGINES[engine]}"
    command.save(
        arguments.out,
        f"{'soak' if soaked else engine}-{command.card(machine)}{part}",
        json=kernel_report.as_json(dict(machine=machine, records=records)),
        md=report.as_markdown(title, machine, records, soaked=soaked),
    )
    sys.exit(bool(report.faults(records, soaked=soaked)))


if __name__ == "__main__":
    main()
