"""What a TMA descriptor costs the host, which encodes it anew at every launch.

One kernel is given eight arrays, and copies the first few by TMA. So only the number of descriptors varies.
"""

import functools
import statistics
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas import mosaic_gpu as plgpu

from bench import timing
from pallas_kernels.bridge import dispatch
from pallas_kernels.gpu import tiles
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher, bind
from pallas_kernels.op import Empty, Op, arguments

COUNTS = 0, 1, 2, 4, 8
_WIDTH, _ROUNDS, _CALLS = 128, 25, 20


def add_rows(warpgroup: tiles.Warpgroup, *, sources: Sequence[jax.Ref], count: int, out: jax.Ref) -> None:
    shared, total = warpgroup.shared, jnp.zeros(_WIDTH, jnp.int32)
    warpgroup.await_previous_kernel()
    for i, source in enumerate(sources[:count]):
        plgpu.copy_gmem_to_smem(source.at[0], shared.rows.at[i], shared.arrived)
        plgpu.barrier_wait(shared.arrived)
        total += shared.rows[i]
    out[0] = total


@arguments
class AddRows[A]:
    sources: tuple[A, ...]
    count: int


def _results(empty: Empty, call: AddRows[Buffer]) -> Buffer:
    return empty((1, _WIDTH), "int32")


def _launch(launcher: Launcher, call: AddRows[Buffer], out: Buffer) -> None:
    shared = dict(rows=plgpu.SMEM((max(COUNTS), _WIDTH), jnp.int32), arrived=plgpu.Barrier())
    kernel = bind(add_rows, sources=[tiles.ref(x) for x in call.sources], count=int(call.count), out=tiles.ref(out))
    launcher.in_tiles(kernel, shared, grid=1, writes=[out])


def _reference(sources: Sequence[jax.Array], count: int) -> jax.Array:
    return sum(sources[:count], jnp.zeros((1, _WIDTH), jnp.int32))


_ADD_ROWS: Op[AddRows] = Op.of("add_rows", AddRows, lambda call, out: None, _results, _launch, _reference)


def add(sources: tuple[torch.Tensor, ...], count: int) -> torch.Tensor:
    return dispatch.run(_ADD_ROWS, AddRows(sources, count), None, "pallas", False)


def run() -> None:
    print(torch.cuda.get_device_name())
    sources = tuple(torch.full((1, _WIDTH), 1 << i, dtype=torch.int32, device="cuda") for i in range(max(COUNTS)))
    for count in COUNTS:
        if not (add(sources, count) == (1 << count) - 1).all():
            raise SystemExit(f"The sum of {count} rows is wrong.")
    call = functools.partial(add, sources)
    # The counts take turns, so that the host's drift falls on all alike.
    rounds = [[timing.time_on_host(call, count, _CALLS) for count in COUNTS] for _ in range(_ROUNDS)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for count, us in zip(COUNTS, times, strict=True):
        print(f"{count} descriptors: {us:.2f} us of host time")
    print(f"Each costs {statistics.linear_regression(COUNTS, times).slope:.2f} us")
