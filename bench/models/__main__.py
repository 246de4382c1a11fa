"""Starts SGLang's server on small models, with the plugin off and on. Compares their outputs, and times their steps."""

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

from bench import report as kernel_report
from bench import runner
from bench.models import compare, report
from bench.models.compare import Record
from bench.models.jobs import Job
from bench.models.shapes import MODELS, Mode

_TIMED: tuple[Mode, ...] = "off", "on"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="the cases to run, such as 'kimi-linear ring'")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="servers that run at once")
    parser.add_argument("--set", metavar="JSON", type=json.loads, default={}, help="more arguments for every server")
    parser.add_argument("--work", type=pathlib.Path, help="an empty folder in which to keep logs and kernel times")
    parser.add_argument(
        "--out", type=pathlib.Path, default=pathlib.Path(__file__).parents[1] / "results", help="folder"
    )
    return parser.parse_args()


def _cases(only: str) -> list[tuple[str, str]]:
    cases = [(name, x) for name, model in MODELS.items() for x in model.variants if re.search(only, f"{name} {x}")]
    absent = {name: [x for x in MODELS[name].needs if not importlib.util.find_spec(x)] for name, _ in cases}
    for name, packages in absent.items():
        if packages:
            print(f"{name} is left out: it needs {' and '.join(packages)}.")
    return [case for case in cases if not absent[case[0]]]


def _run(job: Job) -> Record:
    job.path.mkdir(parents=True)
    with open(log := job.path / "log", "w") as file:
        command, environment = [sys.executable, "-m", "bench.models.server"], os.environ | job.environment()
        subprocess.run(command, env=environment, stdout=file, stderr=file)
    has_finished = (result := job.path / "result.json").exists()
    print(job.path.name, "has finished" if has_finished else f"has failed; see {log}", flush=True)
    if not has_finished:
        return dict(error=(re.findall(r"^[\w.]*(?:Error|Exception)\b.*", log.read_text(), re.M) or ["see its log"])[0])
    kernels = {x.stem: json.loads(x.read_text()) for x in sorted(job.path.glob("*-*.json"))}
    return json.loads(result.read_text()) | dict(kernels=kernels)


def main() -> None:
    arguments = _arguments()
    if obstacle := runner.obstacle() or (not importlib.util.find_spec("sglang") and "SGLang is not installed"):
        raise SystemExit(f"The benchmark cannot run: {obstacle}.")
    if not (cases := _cases(arguments.only)):
        raise SystemExit(f"--only {arguments.only!r} matches no case that can run; the models are {', '.join(MODELS)}.")
    work = str((arguments.work or pathlib.Path(tempfile.mkdtemp(prefix="bench-models-"))).resolve())
    jobs = [Job(*case, mode, work, arguments.set) for case in cases for mode in (*_TIMED, *MODELS[case[0]].checks)]
    jobs.sort(key=lambda job: job.is_timed)  # A timed server waits for all that are still starting.
    with ThreadPoolExecutor(arguments.jobs) as threads:
        done = list(zip(jobs, threads.map(_run, jobs), strict=True))
    records = [
        compare.record(*case, {job.mode: x for job, x in done if (job.model_name, job.variant_name) == case})
        for case in cases
    ]
    results = dict(machine=(machine := runner.machine()), records=records)
    is_part = arguments.only or arguments.set  # A part must not replace a whole run.
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / f"models-{kernel_report.short_name(results)}{'-part' if is_part else ''}.json"
    path.write_text(kernel_report.as_json(results))
    path.with_suffix(".md").write_text(tables := report.as_markdown(machine, records))
    print(f"{tables}\nWritten to {path.with_suffix('.*')}")
    sys.exit(bool(report.faults(records)))


if __name__ == "__main__":
    main()
