"""What the benchmarks' command lines share: their options, the machine's description, and saving results."""

import argparse
import datetime
import importlib.metadata
import pathlib
import re

import torch

from pallas_kernels import source
from pallas_kernels.bridge.runtime import describe_device


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    made.add_argument("--out", type=pathlib.Path, default=pathlib.Path(__file__).with_name("results"), help="folder")
    return made


def need_a_gpu() -> None:
    if obstacle := describe_device(0).obstacle if torch.cuda.is_available() else "torch finds no CUDA device":
        raise SystemExit(f"The benchmark cannot run: {obstacle}.")


def machine(*packages: str) -> dict[str, str]:
    """With the versions of those of the `packages` that are installed."""
    found = (x for name in ("jax", "torch", *packages) for x in list(importlib.metadata.distributions(name=name))[:1])
    run = dict(gpu=torch.cuda.get_device_name(), date=str(datetime.date.today()), source=source.digest())
    return run | {x.name: x.version for x in found}


def card(machine: dict[str, str]) -> str:
    return re.sub(r"^nvidia ", "", machine["gpu"].lower()).split()[0]


def save(folder: pathlib.Path, stem: str, **texts: str) -> None:
    """Writes a file for each suffix, and shows the one in Markdown."""
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, text in texts.items():
        (folder / f"{stem}.{suffix}").write_text(text)
    print(f"{texts['md']}\nWritten to {folder / stem}.*")
