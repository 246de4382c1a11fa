"""Writes a head's outputs, through the gated RMSNorm if there is one. A warp takes a token, with four values a lane."""

from pallas_kernels.delta.config import DIM, Config
from pallas_kernels.delta.drafts import Drafts
from pallas_kernels.delta.gate import Gate
from pallas_kernels.gpu import floats, lanes, memory
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static


@pytree
class Norm:
    logits: Global
    weight: Global
    gate: Gate = static()
    eps: float = static()
    alignment: int = static()
    """Of the rows of `logits`, in bytes."""


def shared_words(config: Config, tokens: int, norm: Norm | None) -> dict[str, int]:
    return {"outputs": tokens * DIM} | ({"norm": 4 * config.threads + tokens * DIM // 2} if norm else {})


def fetch_norm(cta: Cta, config: Config, most: int, norm: Norm, drafts: Drafts, head: Value) -> None:
    """Each thread copies what it will need to shared memory, which leaves the registers to the recurrence."""
    lane, tokens = cta.thread & 31, drafts.count
    cta.shared.norm.copy_from(4 * cta.thread, norm.weight.at(4 * lane), 4 * norm.weight.dtype.itemsize)
    for start in range(0, most, config.threads // 32):
        token = start + (cta.thread >> 5)
        index = 4 * config.threads + token * (DIM // 2) + 2 * lane
        source = drafts.of(norm.logits).at(token, head, 4 * lane)
        if norm.alignment >= 8:
            cta.shared.norm.copy_from(index, source, 8, where=token < tokens)
        else:
            words = source.load_in_pieces(8, norm.alignment, where=token < tokens)
            cta.shared.norm.store(index, *words, where=token < tokens)
    memory.commit_copies()


def write(
    cta: Cta, config: Config, drafts: Drafts, norm: Norm | None, part: Value, out: Global, head: Value, live: Value
) -> None:
    """Each CTA writes its own rows of the head. With a norm, a head's CTAs must be in one cluster."""
    lane, warp, warps = cta.thread & 31, lanes.warp_index(cta.thread), config.threads // 32
    owner, remote = lanes.divide(lane, 32 // config.parts), bool(norm) and config.parts > 1
    member = cta.member - part + owner if remote else None
    if norm:
        memory.await_copies(0)

    @lanes.for_each(warp, drafts.count, warps)
    def _(token: Value) -> None:
        values = Floats(cta.shared.outputs.load(token * DIM + 4 * lane, 4, member=member))
        if norm:
            if norm.gate.rounds_output:
                values = floats.widen(floats.narrow(values, out.dtype), out.dtype)
            mean = floats.fma(floats.sum_lanes(floats.dots([values], [values]), 32), 1 / DIM, norm.eps)
            pairs = cta.shared.norm.load(4 * config.threads + token * (DIM // 2) + 2 * lane, 2)
            logits = floats.widen(pairs, norm.logits.dtype)
            weight = floats.widen(cta.shared.norm.load(4 * cta.thread, norm.weight.dtype.itemsize), norm.weight.dtype)
            values = values * floats.reciprocal_root(mean) * weight * norm.gate.output(logits)
        words = [lanes.pick(live, x, 0) for x in floats.narrow(values, out.dtype)]
        drafts.of(out).at(token, head, 4 * lane).store(8, words, where=owner == part)

    for first, stop in drafts.unowned:
        rows = lanes.for_each(first + warp, stop, warps)
        rows(lambda row: out.at(row, head, 4 * lane).store(8, [0, 0], where=owner == part))

    if remote:
        lanes.sync_cluster()  # No CTA may exit while another reads its outputs.
