"""The op behind the drop-ins for flash-linear-attention: a prefill whose q, k and v have had their convolution.

KDA's log decay serves a gated delta net too, whose own is its unbounded form.
"""

from pallas_kernels import axes, checks, groups
from pallas_kernels.delta import layouts
from pallas_kernels.delta.heads import Heads
from pallas_kernels.delta.prefill import launch as prefill
from pallas_kernels.delta.prefill.chunks import Sequences
from pallas_kernels.delta.prefill.sources import Gates, Source
from pallas_kernels.gpu.buffer import Buffer, Size, elementwise
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.kda.gate import KdaGate
from pallas_kernels.op import Empty, Op, arguments
from pallas_kernels.reference import delta as reference


@arguments
class Chunks[A]:
    """The kernels take only 16-bit heads of 128, and at least one row."""

    q: A
    k: A
    v: A
    g: A
    beta: A
    initial: A | None
    final: A
    """float32 `[requests, H, V, K]`, with any strides."""
    row_starts: A | None
    """By default the requests are equally long."""
    a_log: A | None
    dt_bias: A | None
    lower_bound: float | None
    beta_limit: float | None
    """What the sigmoid of `beta` is multiplied by. None if it has had one."""
    scale: float
    normalises: bool
    applies_gate: bool
    """Otherwise `g` is the log decay."""


def _check(call: Chunks[Buffer], out: Buffer | None) -> None:
    rows, keys, depth = checks.array("q", call.q, checks.FLOATS, "tokens", "H", "K").shape
    checks.array("k", call.k, [call.q.dtype.name], rows, keys, depth)
    _, heads, width = checks.array("v", call.v, [call.q.dtype.name], rows, "HV", "V").shape
    if not keys or heads % keys:
        raise ValueError(f"v must have a multiple of the {keys} heads of q, got {heads}")
    by_channel = [depth] * (getattr(call.g, "ndim", 0) == 3)
    checks.array("g", call.g, checks.WIDEST_FIRST, rows, heads, *by_channel)
    checks.array("beta", call.beta, checks.WIDEST_FIRST, rows, heads)
    requests = "N" if call.row_starts is None else groups.check_starts("cu_seqlens", call.row_starts)
    shape = checks.array("the final state", call.final, ["float32"], requests, heads, width, depth).shape
    checks.optional("initial_state, as [N, HV, V, K],", call.initial, checks.WIDEST_FIRST, *shape)
    checks.optional("A_log", call.a_log, checks.WIDEST_FIRST, heads)
    checks.optional("dt_bias", call.dt_bias, checks.WIDEST_FIRST, heads * (depth if by_channel else 1))
    if call.lower_bound is not None:
        checks.number("lower_bound", call.lower_bound, -1)


def _results(empty: Empty, call: Chunks[Buffer]) -> Buffer:
    return empty(call.v.shape, call.v.dtype)


def _launch(launcher: Launcher, call: Chunks[Buffer], out: Buffer) -> None:
    rows, requests, by_channel = out.shape[0], call.final.shape[0], call.g.ndim == 3
    layouts.check_projections(0, q=call.q, k=call.k, v=call.v, g=call.g if by_channel else None)
    if call.dt_bias and by_channel:
        checks.aligned("dt_bias", call.dt_bias, 4 * call.dt_bias.dtype.itemsize)
    logits = call.g if by_channel else elementwise(call.g)
    gate = KdaGate(call.lower_bound) if call.applies_gate else None
    gates = Gates(logits, call.a_log, call.dt_bias, elementwise(call.beta), gate, call.beta_limit, logits.alignment)
    vectors, heads = (call.q, call.k, call.v), Heads(call.q.shape[1], call.v.shape[1])
    source = Source(vectors, gates, heads, call.normalises, min(x.alignment for x in vectors))
    sequences = Sequences(call.row_starts or Size(rows // requests), Size(rows), Size(requests))
    prefill.launch(launcher, source, sequences, requests, prefill.States(call.final, call.initial), call.scale, out)


CHUNKS: Op[Chunks] = Op.of(
    "delta_chunks",
    Chunks,
    _check,
    _results,
    _launch,
    reference.chunks,
    updates="final",
    axes=axes.vectors("a_log", "dt_bias"),
    architectures=prefill.ARCHITECTURES,
)
