"""Writes a head's outputs, through the gated RMSNorm if there is one. A warp takes a token, with four values a lane."""

from typing import Any

from pallas_kernels.gpu import floats, lanes, memory
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.kda.config import DIM, Config


@pytree
class Norm:
    gate: Any
    weight: Any
    eps: float = static()
    alignment: int = static()
    """Of the rows of `gate`, in bytes."""


def shared_words(config: Config, tokens: int, norm: Norm | None) -> dict[str, int]:
    return {"outputs": tokens * DIM} | ({"norm": 4 * config.threads + tokens * DIM // 2} if norm else {})


def fetch_norm(block: Block, config: Config, tokens: int, norm: Norm, request: Value, head: Value) -> None:
    """Each thread copies what it will need to shared memory, which leaves the registers to the recurrence."""
    lane = block.thread & 31
    block.shared.norm.copy_from(4 * block.thread, norm.weight.at(4 * lane), 4 * norm.weight.dtype.itemsize)
    for start in range(0, tokens, config.threads // 32):
        token = start + (block.thread >> 5)
        index, source = 4 * config.threads + token * (DIM // 2) + 2 * lane, norm.gate.at(request, token, head, 4 * lane)
        if norm.alignment >= 8:
            block.shared.norm.copy_from(index, source, 8, where=token < tokens)
        else:
            words = source.load_in_pieces(8, norm.alignment, where=token < tokens)
            block.shared.norm.store(index, *words, where=token < tokens)
    memory.commit_copies()


def write(
    block: Block, config: Config, tokens: int, norm: Norm | None, part: Value, out: Global, head: Value, live: Value
) -> None:
    """Each block writes its own rows to `out` `[T, H, V]`. With a norm, a head's blocks must form a cluster."""
    lane = block.thread & 31
    owner, remote = lanes.divide(lane, 32 // config.parts), bool(norm) and config.parts > 1
    if norm:
        memory.await_copies(0)

    @lanes.for_each(lanes.warp_index(block.thread), tokens, config.threads // 32)
    def _(token: Value) -> None:
        values = Floats(block.shared.outputs.load(token * DIM + 4 * lane, 4, rank=owner if remote else None))
        if norm:
            mean = floats.fma(floats.sum_lanes(floats.dots([values], [values]), 32), 1 / DIM, norm.eps)
            pairs = block.shared.norm.load(4 * config.threads + token * (DIM // 2) + 2 * lane, 2)
            gate = floats.widen(pairs, norm.gate.dtype)
            weight = floats.widen(
                block.shared.norm.load(4 * block.thread, norm.weight.dtype.itemsize), norm.weight.dtype
            )
            values = values * floats.reciprocal_root(mean) * weight * floats.sigmoid(gate)
        words = [lanes.pick(live, x, 0) for x in floats.narrow(values, out.dtype)]
        out.at(token, head, 4 * lane).store(8, words, where=owner == part)

    if remote:
        lanes.sync_cluster()  # No block may exit while another reads its outputs.
