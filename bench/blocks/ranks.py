"""The block indexer on several GPUs of one host: split against unsplit, with both collectives timed."""

import itertools
import tempfile
from typing import Any

import torch
from torch import distributed

from bench import timing
from bench.blocks import cases as blocks
from pallas_kernels import bridge

_CONTEXT = 131072


def _measure(rank: int, world: int, keys: str, batch: int) -> list[float]:
    """The slowest rank's microseconds: unsplit, split, and by the automatic choice."""
    replicas, heads = max(world // blocks.MODEL_HEADS, 1), max(blocks.MODEL_HEADS // world, 1)
    mine = slice(rank // replicas * heads, (rank // replicas + 1) * heads)
    torch.manual_seed(0)  # Every rank holds the same keys.
    input_sets = [blocks.layer(keys, blocks.MODEL_HEADS, batch, _CONTEXT).arguments() for _ in range(8)]
    options: dict[str, Any] = dict(group=distributed.group.WORLD, replicas=replicas)
    results = []
    times: list[float] = []
    for split in (False, True, None):

        def call(x: Any, split: bool | None = split) -> torch.Tensor:
            return bridge.select_blocks(x[0][:, mine], *x[1:], split=split, **options)

        results.append(call(input_sets[0]))
        distributed.barrier()
        times += timing.time_graphs({"call": call}, input_sets).values()
    summary = torch.tensor([*times, any(not torch.equal(x, results[0]) for x in results)], device="cuda")
    distributed.all_reduce(summary, distributed.ReduceOp.MAX)
    if summary[-1]:
        raise AssertionError(f"split and unsplit differ with {keys} keys at batch {batch}")
    return summary[:-1].tolist()


def _run_rank(rank: int, world: int, folder: str) -> None:
    torch.cuda.set_device(device := torch.device("cuda", rank))
    distributed.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=world, device_id=device)
    lines = [f"Microseconds a call on {world} x {torch.cuda.get_device_name()}, at {_CONTEXT:,} tokens", ""]
    lines += ["| keys | batch | unsplit | split | automatic |", "|---|--:|--:|--:|--:|"]
    for keys, batch in itertools.product(blocks.DTYPES, (1, 8, 16, 32)):
        lines.append(f"| {keys} | {batch} | {' | '.join(f'{us:.1f}' for us in _measure(rank, world, keys, batch))} |")
    if rank == 0:
        print("\n".join(lines), flush=True)
    distributed.destroy_process_group()


def run(world: int) -> None:
    if world > torch.cuda.device_count():
        raise SystemExit(f"--ranks {world} needs as many GPUs, and torch finds {torch.cuda.device_count()}.")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run_rank, (world, folder), nprocs=world)
