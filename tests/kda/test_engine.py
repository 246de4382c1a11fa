"""KDA as an engine calls it: its layouts, graphs, donation and sharding, and its mistakes."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge, dispatch
from pallas_kernels.gpu import unstable
from pallas_kernels.gpu.devices import H100
from tests.kda.support import F32, assert_close, envelope, on_device, problem
from tests.support import BF16, DEVICE, ON_GPU, REFERENCE, assert_same, ints, map_arrays, tensors


def decode(x, module=bridge, **options):
    qkv, gate, beta, own = map_arrays(lambda a: a[:, 0], (x.qkv, x.gate, x.beta, x.options), type(x.qkv))
    return module.kda_decode(qkv, gate, beta, x.weights, x.state, x.slots, **own | options)


@pytest.mark.parametrize(("dtype", "ring"), [(F32, True), (BF16, False)])
def test_slices_of_a_fused_projection_and_envelope_pools(kernels, dtype, ring):
    dense = on_device(problem([3, -1, 0], 3, dtype=dtype, ring=ring, norm=True, layers=(2,), pool=4))
    pitch = 3 * 2**29 + 48 if ON_GPU else 2**20  # On a GPU, slot 3 lies past 4 GiB.
    (state_room, state), (scratch_room, scratch) = envelope(dense.state, pitch), envelope(dense.scratch, pitch)
    fused = torch.cat([dense.qkv, dense.options["norm_gate"].flatten(2)], -1)
    x = dense.replace(
        qkv=fused[..., :768],
        beta=torch.nn.functional.pad(dense.beta, (129, 13))[..., 129:131],
        state=state,
        slots=dense.slots.long(),
        scratch=scratch,
        options=dense.options | {"norm_gate": fused[..., 768:].unflatten(2, (2, 128))},
    )
    rows, accepted = tensors((np.int64([3, 1, 2]), np.int64([2, 1, 3])))
    before, out = jax.tree.map(torch.clone, state), torch.full((3, 3, 2, 256), 7, dtype=torch.bfloat16, device=DEVICE)

    def run(x, **options):
        verified = x.verify(bridge, layer=1, scratch_rows=rows, **options)
        assert_same(x.state, before)
        return verified, bridge.kda_commit(x.state, x.scratch, x.slots, accepted, scratch_rows=rows), decode(x, layer=0)

    assert_same(run(x, out=out[..., 128:]), run(dense))
    assert (out[..., :128] == 7).all() and out[..., 128:].any()
    for view in jax.tree.leaves((state, scratch)):
        view.view(torch.uint8).fill_(0x5A)
    assert all(room.min() == room.max() == 0x5A for room in (state_room, scratch_room))


@pytest.mark.parametrize("ring", [False, True])
def test_the_dlpack_path_updates_the_callers_tensors(kernels, unknown_jax, ring):
    def run(x):
        out, scratch = x.verify(bridge)
        bridge.kda_commit(x.state, scratch, x.slots, tensors(ints(1, 2)))
        return out, decode(x)[0], x.state, x.scratch

    x = problem([1, 0], 2, ring=ring, pool=2)
    if ring:  # Give the output the shape of the ring's members, so that it could be handed their memory.
        x.scratch = pk.KdaRing(*(a[:, :, :2] for a in jax.tree.leaves(x.scratch)[:4]), x.scratch.conv)
    want = run(on_device(x))
    with unknown_jax():
        assert_same(run(on_device(x)), want)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_rounds_that_keep_one_token_are_decode(kernels, dtype):
    first = problem([2, 0], 4, heads=2, dtype=dtype, ring=dtype == F32, norm=True)
    x, y, one = on_device(first), on_device(first), tensors(ints(1, 1))
    y = x.replace(state=y.state)
    agreed = torch.tensor(True, device=DEVICE)
    torch.manual_seed(0)
    for _ in range(2048 if ON_GPU else 4):
        for inputs in (x.qkv, x.gate, x.beta):
            inputs.normal_()
        agreed &= (x.verify(bridge)[0][:, 0] == decode(y)[0]).all()
        bridge.kda_commit(x.state, x.scratch, x.slots, one)
    assert agreed
    assert_same(x.state, y.state)


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("ring", [False, True])
def test_a_graph_follows_changed_slots_and_allocates_only_outputs(ring):
    def run(x, accepted):
        return x.verify(bridge)[0], bridge.kda_commit(x.state, x.scratch, x.slots, accepted), decode(x), x.scratch

    x, accepted = on_device(problem([1, 2], 4, ring=ring)), tensors(ints(1, 1))
    run(x, accepted)
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(x, accepted)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**16
    for seed, slots in enumerate(([3, 1], [-1, 0])):
        fresh = on_device(problem(slots, 4, ring=ring, seed=seed + 1))
        jax.tree.map(lambda a, b: isinstance(a, torch.Tensor) and a.copy_(b), vars(x), vars(fresh))
        accepted.copy_(tensors(ints(4, 2 + seed)))
        graph.replay()
        assert_same(results, run(fresh, accepted))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("tokens", range(1, 17))
def test_every_token_count_at_every_split(tokens):
    """Each count is machine code of its own. Ring and snapshots, split in different ways, must give the same bits."""
    x = on_device(problem([0], tokens, heads=1, dtype=[F32, BF16][tokens % 2], norm=tokens % 3 == 0, pool=1))
    ring = tensors(problem([0], tokens, heads=1, ring=True, pool=1).scratch)
    want = x.verify(bridge)[0]
    assert torch.allclose(want, x.verify(bridge, implementation="xla")[0], rtol=2**-6, atol=2**-8 * want.abs().max())
    for count, scratch in ((128, ring), (256, x.scratch), (2048, [ring, x.scratch][tokens // 2 % 2])):
        inputs = {name: vars(x)[name] for name in ("qkv", "gate", "beta", "slots", "options")}
        many = x.replace(
            scratch=scratch, **map_arrays(lambda a, n=count: a.expand(n, *a.shape[1:]), inputs, torch.Tensor)
        )
        rows = torch.full((count,), -1, device=DEVICE)
        assert (many.verify(bridge, scratch_rows=rows, ring_rows=rows if scratch is ring else None)[0] == want).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_many_waves_of_blocks_leave_the_committed_history_alone():
    before = problem(range(200), 4, heads=12, dtype=BF16, ring=True, pool=200)
    x = on_device(before)
    out = x.verify(bridge)[0]
    assert_same(x.state, before.state)
    for i in range(200):
        assert torch.equal(x.requests(slice(i, i + 1)).verify(bridge)[0][0], out[i])


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_two_streams_give_the_same_bits_every_time():
    problems = [on_device(problem(range(n), 8, heads=12, dtype=BF16, ring=True, norm=True, seed=n)) for n in (2, 40)]
    alone = [x.verify(bridge)[0] for x in problems]
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in problems], []
    for _ in range(200):
        for stream, x, want in zip(streams, problems, alone, strict=True):
            with torch.cuda.stream(stream):
                results.append((x.verify(bridge)[0] == want).all())
    torch.cuda.synchronize()
    assert torch.stack(results).all()


def whole_step(pools, qkv, gate, beta, weights, slots):
    """Verifies two layers in a loop, commits, and decodes."""
    state, scratch = pools

    def verify(scratch, layer):
        return pk.kda_verify(qkv, gate, beta, weights, state, slots, scratch, lower_bound=-5, layer=layer)[::-1]

    scratch, outs = jax.lax.scan(verify, scratch, np.arange(2, dtype=np.int32))
    state = pk.kda_commit(state, scratch, slots, slots * 0 + 2)
    out, state = pk.kda_decode(qkv[:, 0], gate[:, 0], beta[:, 0], weights, state, slots, lower_bound=-5, layer=1)
    return (state, scratch), outs, out


def step_arguments(ring, pool=None):
    x = problem([1, 0], 2, ring=ring, layers=(2,), pool=pool)
    return (x.state, x.scratch), x.qkv, x.gate, x.beta, x.weights, x.slots


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("ring", [False, True])
def test_donated_pools_are_updated_in_place(ring):
    pools, *rest = step_arguments(ring, pool=30)
    step, donated = jax.jit(whole_step, donate_argnums=0), jax.device_put(pools)
    assert step.lower(donated, *rest).compile().memory_analysis().temp_size_in_bytes < 2**16
    addresses = jax.tree.map(lambda x: x.unsafe_buffer_pointer(), donated)
    got = step(donated, *rest)
    assert jax.tree.map(lambda x: x.unsafe_buffer_pointer(), got[0]) == addresses
    kept = jax.device_put(pools)
    assert_same(whole_step(kept, *rest), got)
    assert_same(kept, pools)


def sharded(function, devices):
    """Each device is given its own arguments, along a new leading axis."""
    mesh, each = jax.sharding.Mesh(devices, ("rank",)), jax.P("rank")
    body = lambda *xs: jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], xs)))  # noqa: E731
    return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=each, out_specs=each))


def test_shard_map(kernels):
    arguments = step_arguments(True)
    got = sharded(whole_step, jax.devices()[:1])(*map_arrays(lambda x: x[None], arguments))
    assert_same(jax.tree.map(lambda x: x[0], got), jax.jit(whole_step)(*arguments))


def test_pools_are_aliased_when_lowered_under_shard_map():
    arguments = map_arrays(lambda x: x[None], step_arguments(False))
    with dispatch.targeting(H100, interpreted=False), unstable.lowering_for(H100.capability, H100.shared_bytes):
        program = sharded(whole_step, jax.devices()[:1]).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("stablehlo.output_operand_alias<") == 6


GOOD = problem([1, 0], 2, heads=1)
RING = problem([1, 0], 2, heads=1, ring=True).scratch


changed = dataclasses.replace


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(scratch=None), "scratch must be a KdaSnapshots or a KdaRing"),
        (dict(scratch=changed(GOOD.scratch, recurrent=None)), "scratch.recurrent must be an array of float32"),
        (
            dict(scratch=changed(GOOD.scratch, recurrent=GOOD.scratch.recurrent.astype(BF16))),
            "recurrent must be float32",
        ),
        (dict(scratch=map_arrays(lambda a: a[:, :1], GOOD.scratch)), "scratch.conv must have room for 2 tokens"),
        (dict(scratch=map_arrays(lambda a: a[:1], GOOD.scratch)), "scratch must have a row for each of the 2"),
        (dict(scratch=changed(RING, beta=None)), "scratch.beta must be an array"),
        (dict(scratch=changed(RING, log_decay=RING.k)), "scratch.log_decay must be float32"),
        (dict(scratch=map_arrays(lambda a: a[:3], RING)), "scratch.k must have a row for each of the 4 slots"),
        (dict(state=GOOD.scratch), "state must be a KdaState"),
        (
            dict(state=changed(GOOD.state, conv=GOOD.state.conv[:, :2])),
            r"state.conv must be bfloat16 .* \[4, 3, 384",
        ),
        (dict(state=map_arrays(lambda a: a[None], GOOD.state)), "state has a layer axis, so layer must"),
        (dict(qkv=GOOD.qkv[..., :256]), "qkv must have 3 . heads . 128 channels"),
        ({x: getattr(GOOD, x).repeat(33, 1) for x in ("qkv", "gate", "beta")}, "qkv must have from 1 to 64 tokens"),
        (dict(beta=GOOD.beta[:1]), "beta must be"),
        (
            dict(weights=changed(GOOD.weights, conv=GOOD.weights.conv.T)),
            r"weights.conv must be float32 or .* \[384, 4\]",
        ),
        (dict(options=dict(lower_bound=5.0)), "lower_bound must be finite and negative"),
        (dict(options=GOOD.options | dict(norm_gate=GOOD.gate)), "norm_gate and weights.norm must be given together"),
        (dict(options=GOOD.options | dict(scratch_rows=ints(0))), "scratch_rows must have an entry for each"),
        (dict(options=GOOD.options | dict(ring_rows=ints(0, 1))), "ring_rows needs a KdaRing"),
        (dict(options=GOOD.options | dict(layer=0)), "layer must be None unless"),
    ],
)
def test_a_bad_argument_is_named(ops, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GOOD.replace(**changes).verify(ops)


def test_bad_commits_are_named():
    with pytest.raises(ValueError, match="track_slots and track_steps"):
        REFERENCE.kda_commit(GOOD.state, RING, GOOD.slots, GOOD.slots, track_slots=GOOD.slots)
    with pytest.raises(ValueError, match="scratch must have a leading layer axis"):
        REFERENCE.kda_commit(map_arrays(lambda a: a[None], GOOD.state), RING, GOOD.slots, GOOD.slots)


def test_bad_layouts_are_refused_before_any_write(kernels):
    x = on_device(GOOD)
    snapshots = x.scratch.recurrent
    shifted = torch.zeros(snapshots.numel() + 1, device=DEVICE)[1:].view(snapshots.shape)
    wide = torch.zeros(4, 1, 128, 256, device=DEVICE)[..., :128]
    for changes, message in (
        (dict(scratch=changed(x.scratch, recurrent=shifted)), "scratch.recurrent .* address of 4 modulo 16"),
        (dict(state=changed(x.state, recurrent=x.state.recurrent.mT)), "state.recurrent must have a contiguous last"),
        (dict(state=changed(x.state, recurrent=wide)), r"state.recurrent must have contiguous \[V, K\]"),
        (dict(options=x.options | {"out": x.gate[:1].expand_as(x.gate)}), "out must have rows that do not overlap"),
    ):
        with pytest.raises(ValueError, match=message):
            x.replace(**changes).verify(bridge)
    assert_same(x.scratch, GOOD.scratch)


@given(st.integers(0, 7), st.integers(0, 7), st.sampled_from([0, 1, 2, 4, 12]))
def test_projections_at_any_offset_and_pitch(kernels, qkv_offset, gate_offset, surplus):
    """SGLang's Kimi has rows that are 4,876 values apart."""

    def inside_wider_rows(x, offset):
        rows = torch.nn.functional.pad(x.flatten(2), (offset, 8 - offset + surplus), value=torch.nan)
        return rows[..., offset : offset + x[0, 0].numel()].view(x.shape)

    dense = on_device(problem([1, 0], 2, heads=1, norm=True))
    norm_gate = inside_wider_rows(dense.options["norm_gate"], gate_offset)
    x = dense.replace(qkv=inside_wider_rows(dense.qkv, qkv_offset), gate=inside_wider_rows(dense.gate, gate_offset))
    assert_same(x.verify(bridge, norm_gate=norm_gate)[0], dense.verify(bridge)[0])


@pytest.mark.parametrize("narrow", ["conv a_log dt_bias conv_bias norm", "conv conv_bias", "dt_bias norm"])
def test_bf16_weights_are_widened_exactly(ops, narrow):
    x = problem([1, 0], 2, heads=1, norm=True, bias=True)
    rounded = dataclasses.replace(x.weights, **{name: vars(x.weights)[name].astype(BF16) for name in narrow.split()})
    widened = map_arrays(lambda a: a.astype(F32), rounded)
    assert_same(x.verify(ops, weights=rounded), x.verify(ops, weights=widened))
    assert_same(x.verify(REFERENCE, weights=rounded), x.verify(REFERENCE, weights=widened))


@pytest.mark.parametrize("ring", [False, True])
@given(st.integers(1, 35), st.integers(0, 34))
@example(17, 15)
@example(35, 16)
def test_a_commit_takes_more_tokens_than_verify_can(torch_ops, ring, accepted, tracked):
    """As when the engine's own kernel verified a long draft."""
    x, tracked = problem([1], 35, heads=1, ring=ring, pool=2), min(tracked, accepted - 1)
    call = x.state, x.scratch, x.slots, ints(accepted)
    got, want = (o.kda_commit(*call, track_slots=ints(0), track_steps=ints(tracked)) for o in (torch_ops, REFERENCE))
    assert_close(got, want)
    assert_same(got.conv, x.scratch.conv[0, [tracked, accepted - 1]])
    assert ring or (got.recurrent == x.scratch.recurrent[0, [tracked, accepted - 1]]).all()
