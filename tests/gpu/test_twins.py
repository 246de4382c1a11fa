"""Every per-thread operation against its twin. Operations are found by watching the kernels run, and not listed.

An instruction that works on registers alone is run on the GPU by itself, on operands that the kernels gave it. One
that touches memory is checked through the results of the calls that use it.
"""

import collections
import dataclasses
import functools
import re
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest
from jax import lax

from pallas_kernels import bridge, dispatch
from pallas_kernels.gpu import interpreter, lanes, packed
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.devices import EXAMPLES
from pallas_kernels.gpu.jax_launcher import JaxLauncher
from pallas_kernels.gpu.kernel import Kernel
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import numbered
from tests.agreement import assert_agree, reference
from tests.blocks import support as blocks_support
from tests.calls import CALLS
from tests.gpu import ptx_digests
from tests.indexer.support import ragged, with_scales
from tests.kda import support as kda_support
from tests.support import BF16, E5M2, SMALL_GPU, Ops, arrays, map_arrays, problem, random_scores, tensors, vectors

F16, THREADS, CTAS = np.float16, 128, 4
TOUCHES_MEMORY = re.compile(r"\b(ld|st|cp|atom|red|wgmma|prefetch)\.")


def _calls():
    """Each as an architecture, an op and its arguments."""
    half = kda_support.problem([1, 0], 9, heads=1, dtype=F16, ring=True, bound=None).arguments() | {"chunked": True}
    lse = vars(blocks_support.problem([300], 384, dtypes=(F16, E5M2))) | {"score": "lse"}
    more = [
        ("kda_verify", map_arrays(lambda x: x.astype(F16) if x.dtype == BF16 else x, half)),
        ("block_scores", lse),
        ("fp4_scores", vars(with_scales(ragged([2], [200], 256)[0], 125, 3)) | {"rows_per_request": 2}),
        ("quantize_fp4", dict(x=vectors(0, 9, dtype=F16, spread=5))),
        ("top_k", dict(scores=random_scores(4, 3, 20000, F16), k=40, lengths=np.int64([20000, 2**40, 9]))),
        ("top_k", dict(scores=random_scores(0, 9, 200000, F16), k=40, lengths=np.int32([200000, *range(8)]))),
        ("top_k", dict(scores=random_scores(0, 1, 16000, F16), k=40)),
        ("top_k", dict(scores=random_scores(0, 9, 40000, np.float32), k=9)),
        ("prepare_fp8_queries", CALLS["prepare_fp8_queries"] | {"round_scale": False}),
    ]
    usual = [(name, x) for name, x in CALLS.items() if name != "dequantize_fp4" and not name.endswith("prefill")]
    without_wgmma = [("fp4_scores", vars(problem([70], 128))), ("block_scores", CALLS["block_scores"])]
    without_wgmma += [(name, CALLS[name]) for name in ("index_scores", "prepare_fp8_queries")]
    return [("sm90", *x) for x in usual + more] + [("sm80", *x) for x in without_wgmma]


WATCHED = _calls()


def _functions(code):
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        yield from [inner] * (not inner.co_name.startswith("<") or inner.co_name == "<lambda>")
        yield from _functions(inner)


@functools.cache
def watch():
    """The places of the functions that ran, and by instruction its twin, result types and some threads' operands."""
    ran, seen, evaluate = set(), collections.defaultdict(list), interpreter._Evaluator._inline_mgpu

    def sample(evaluator, eqn, operands):
        instruction, active = eqn.params["mgpu_fn"], evaluator.machine.active
        if instruction.asm and eqn.outvars and not TOUCHES_MEMORY.search(instruction.asm):
            kinds = tuple(x.dtype for x in operands), tuple(x.aval.dtype for x in eqn.outvars)
            samples = seen[instruction.asm, *kinds]
            if len(samples) < 64:
                some = np.random.default_rng(len(samples)).choice(np.flatnonzero(active), 32)
                samples.append((instruction.twin, [np.broadcast_to(x, active.shape)[some] for x in operands]))
        return evaluate(evaluator, eqn, operands)

    def started(code, _):
        ran.add((code.co_filename, code.co_firstlineno, code.co_name))
        return sys.monitoring.DISABLE

    Kernel.trace.cache_clear()
    packed._bfloat16_values.cache_clear()  # A function whose result is remembered would not be seen to run.
    sys.monitoring.use_tool_id(tool := sys.monitoring.PROFILER_ID, "twins")
    sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, started)
    sys.monitoring.set_events(tool, sys.monitoring.events.PY_START)
    try:
        with mock.patch.object(interpreter._Evaluator, "_inline_mgpu", sample):
            for architecture, name, arguments in WATCHED:
                device = dataclasses.replace(EXAMPLES[architecture], multiprocessors=SMALL_GPU.multiprocessors)
                with dispatch.targeting(device, interpreted=True):
                    got = arrays(getattr(bridge, name)(**tensors(arguments, "cpu")))
                assert_agree(name, arguments, got, reference(name, arguments))
    finally:
        sys.monitoring.set_events(tool, 0)
        sys.monitoring.free_tool_id(tool)
    return ran, seen


def test_the_watched_calls_reach_every_operation_and_every_twin():
    modules = [compile(path.read_text(), str(path), "exec") for path in ptx_digests.MODULES]
    is_type = lambda code: code.co_name.lstrip("_")[0].isupper()  # noqa: E731
    functions = [x for module in modules for x in _functions(module) if not is_type(x)]
    assert len(functions) > 100
    missed = {(x.co_filename, x.co_firstlineno, x.co_name) for x in functions} - watch()[0]
    assert not missed, f"add a call to `_calls` that reaches {sorted(missed)}"


def _operands(asm, samples):
    """`[operands][CTAS * THREADS]`. An integer instruction also gets random bits; products get moderate numbers."""
    rng, count = np.random.default_rng(0), CTAS * THREADS
    columns = [np.concatenate(x) for x in zip(*(operands for _, operands in samples), strict=True)]
    chosen = rng.integers(0, len(columns[0]), count) if columns else None
    operands = [x[chosen] for x in columns]
    for x in (x for x in operands if x.dtype == np.int32):
        if "mma." in asm:
            x[:] = rng.integers(0, 2**32, count).astype(np.int32) & lanes.i32(0x83FF83FF) | 0x3C003C00
        elif not re.search("f16|f32", asm):
            x[:THREADS] = rng.integers(0, 2**32, THREADS).astype(np.int32)
    return operands


def _on_gpu(instructions):
    """For each `(asm, result types, operands)`, the bits of its results."""
    inputs = [
        x.astype(np.int32) if x.dtype == bool else x.view(np.int32) for *_, operands in instructions for x in operands
    ]
    counts = [len(outs) for _, outs, _ in instructions]

    def body(cta, x, out):
        thread, rows, places = cta.index * THREADS + cta.thread, iter(range(len(inputs))), iter(range(sum(counts)))
        for asm, outs, operands in instructions:
            words = [(x.integer(next(rows), thread), operand.dtype) for operand in operands]
            values = [word != 0 if kind == np.bool_ else lax.bitcast_convert_type(word, kind) for word, kind in words]
            for result in numbered(asm, values, outs, twin=None, pure=False):
                out.at(next(places), thread).store(4, [lax.bitcast_convert_type(result, np.int32)])

    @jax.jit
    def run(x):
        launcher = JaxLauncher(dispatch.find_target()[0].device, interpreted=False)
        out = launcher.empty((sum(counts), CTAS * THREADS), "int32")
        operands = dict(x=Buffer.dense(x.shape, x.dtype, x), out=out)
        launcher.launch(body, operands, writes=[out], grid=CTAS, threads=THREADS)
        return launcher.result(out)

    return np.split(np.asarray(run(np.stack(inputs))), np.cumsum(counts)[:-1])


def _by_twin(twin, outs, operands):
    with np.errstate(all="ignore"):
        results = twin(Machine(range(CTAS), THREADS, 1, 1, []), *operands)
    results = results if isinstance(results, list | tuple) else [results]
    return np.stack([x.astype(kind).view(np.int32) for x, kind in zip(results, outs, strict=True)])


def _agree(asm, operands, got, want):
    """Bit for bit, but that a NaN may be any, and that products and the special functions round in their own way."""
    with np.errstate(all="ignore"):
        if "mma." in asm:
            return np.allclose(got.view("f4"), want.view("f4"), rtol=1e-5, atol=1e-4)
        if ".approx" in asm:
            is_subnormal = np.stack([x.view(np.int32) & 0x7F800000 == 0 for x in operands])
            atol = 2**-21 if "lg2" in asm else 2**-125
            return (np.isclose(got.view("f4"), want.view("f4"), 2**-21, atol, equal_nan=True) | is_subnormal).all()
        same = got == want
        for kind in (np.float32, BF16, F16) if re.search("f16|f32|prmt.b32 pair", asm) else ():
            a, b = (x[..., None].view(kind).astype("f4") for x in (got, want))
            if kind is np.float32 or re.search("f16|prmt", asm):
                same |= ((a == b) & ("max" in asm) | (a.view("i4") == b.view("i4")) | np.isnan(a) & np.isnan(b)).all(-1)
        return same.all()


def disagreements(change=lambda asm: asm):
    found = list(watch()[1].items())
    instructions = [(asm, outs, _operands(asm, samples)) for (asm, _, outs), samples in found]
    results = _on_gpu([(change(asm), *rest) for asm, *rest in instructions])
    wanted = [_by_twin(samples[0][0], *x[1:]) for x, (_, samples) in zip(instructions, found, strict=True)]
    return [asm for (asm, _, x), *pair in zip(instructions, results, wanted, strict=True) if not _agree(asm, x, *pair)]


@pytest.mark.gpu
def test_each_instruction_matches_its_twin_and_a_changed_one_would_not():
    assert not disagreements()
    wrong = disagreements(lambda asm: asm.replace("add.rn.f32", "sub.rn.f32").replace("sync.bfly", "sync.down"))
    assert {re.search(r"add.rn.f32|bfly", asm)[0] for asm in wrong} == {"add.rn.f32", "bfly"}


@pytest.mark.gpu
@pytest.mark.parametrize(("kernels", "name", "arguments"), WATCHED, indirect=["kernels"])
def test_a_watched_call_gives_the_same_on_the_gpu(kernels, name, arguments):
    assert_agree(name, arguments, getattr(Ops("torch"), name)(**arguments), reference(name, arguments))


def test_no_ptx_has_changed_since_a_gpu_confirmed_it(request):
    if request.config.getoption("--record-ptx"):
        pytest.skip("the record is being rewritten")
    changed = {name for name, _ in ptx_digests.current().items() ^ ptx_digests.recorded().items()}
    assert not changed, "on a GPU, run: make test ARGS=--record-ptx"


def test_a_changed_instruction_changes_its_digest_and_a_changed_comment_does_not():
    source = (ptx_digests.PRIMITIVES.parent / "floats.py").read_text()
    edited = source.replace('"add.rn.f32"', '"sub.rn.f32"').replace("A number beats NaN.", "Or so.")
    before, after = (ptx_digests.of_source("floats", text) for text in (source, edited))
    assert [name for name in before if before[name] != after[name]] == ["floats.Floats.__add__"]
