"""The drop-ins against their originals."""

import inspect
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from torch.fx.experimental.proxy_tensor import make_fx

from pallas_kernels import bridge, drop_in
from pallas_kernels.topk import like
from tests.support import BF16, DEVICE, ON_GPU, ROOT, arrays, assert_same, recording_kernels, tensors
from tests.topk.support import DTYPES, any_scores, bits_of

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.filterwarnings("ignore:invalid value encountered")]
topk = bridge.drop_in.topk
SHAPES = [((8, 250), 32), ((2, 4, 3001), 70), ((8, 40), 40), ((40001,), 5), ((8, 70000), 33)]
if ON_GPU:
    SHAPES += [((8, 2048), 8), ((8, 1), 1), ((8, 5000), 4096), ((8, 20000), 1), ((2, 300000), 1000), ((200, 1024), 7)]
CASES = [
    (*case, dtype)
    for i, case in enumerate(SHAPES)
    for j, dtype in enumerate(DTYPES)
    if (i + j) % (2 if ON_GPU else len(DTYPES)) == 0 or (j == 0 and (ON_GPU or i < 2))
]


@pytest.fixture
def even_if_slower(monkeypatch):
    monkeypatch.setattr(like, "would_lose", lambda *_: False)


def launches_kernels(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    return ("mosaic_gpu" if ON_GPU else "python_cpu_callback") in text


@pytest.mark.usefixtures("even_if_slower")
@pytest.mark.parametrize(("shape", "k", "dtype"), CASES)
@given(seed=st.integers(0, 10**6))
def test_the_kernels_give_the_bits_of_lax_top_k(shape, k, dtype, seed):
    """On a GPU the original departs from its own order of zeros and NaNs if `k` is at most 16."""
    scores = any_scores(seed, shape, dtype)
    values, indices = drop_in.top_k(scores, k)
    assert_same(indices, lax.top_k(jax.device_put(scores, jax.devices("cpu")[0]) if k <= 16 else scores, k)[1])
    assert values.dtype == dtype
    assert_same(bits_of(values), np.take_along_axis(bits_of(scores), np.asarray(indices), -1))


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "axis", "is_ours"),
    [
        ((250, 8), np.float32, 31, 0, True),
        ((2, 250, 4), np.float32, np.int64(31), -2, True),
        ((8, 250), np.float32, 32, -1, False),
        ((3, 7), np.float32, 1, -1, False),
        ((3, 3001), np.float32, 2, -1, False),
        ((3, 3001), BF16, 2, -1, True),
        ((1, 2**17), np.float32, 1, -1, True),
        ((65, 2**17), np.float32, 1, -1, False),
        ((0, 9), np.float32, 2, -1, False),
        ((3, 9), np.float32, 0, -1, False),
        ((40000,), BF16, 4097, -1, False),
        ((3, 9), np.uint8, 2, -1, False),
        ((3, 9), np.uint32, 2, 0, False),
        ((3, 9), np.bool_, 2, -1, False),
    ],
)
def test_other_axes_and_calls_that_are_handed_to_lax(shape, dtype, k, axis, is_ours):
    scores = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
    assert_same(drop_in.top_k(scores, k, axis=axis), lax.top_k(scores, k, axis=axis))
    assert launches_kernels(lambda x: drop_in.top_k(x, k, axis=axis, is_stable=False), scores) == is_ours


@pytest.mark.parametrize(("shape", "k", "axis"), [((3, 9), 10, -1), ((3, 9), -1, -1), ((3, 9), 1, 2), ((), 1, -1)])
def test_a_faulty_call_raises_what_the_original_does(shape, k, axis):
    for original, ours, scores, name in (lax.top_k, drop_in.top_k, jnp, "axis"), (torch.topk, topk, torch, "dim"):
        messages = []
        for function in original, ours:
            with pytest.raises((ValueError, RuntimeError, IndexError)) as raised:
                function(scores.zeros(shape), k, **{name: axis + 2 * (not shape)})
            messages.append(str(raised.value))
        assert messages[0] == messages[1]


def test_the_signature_and_the_derivatives_of_lax_top_k():
    def parameters(function):
        return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]

    def derivatives(top_k):
        loss = lambda x: (top_k(x, 31)[0] ** 3).cumsum(-1).sum()  # noqa: E731
        second = jax.jit(lambda x: jax.jvp(jax.vmap(jax.grad(loss)), (x,), (x,)))
        return second(np.random.default_rng(0).integers(-9, 9, (8, 250)).astype(np.float32))

    assert parameters(drop_in.top_k) == parameters(lax.top_k)
    assert_same(derivatives(drop_in.top_k), derivatives(lax.top_k))


@pytest.mark.usefixtures("even_if_slower")
@pytest.mark.parametrize(("shape", "k", "dtype", "largest"), [(*x, i % 2 == 0) for i, x in enumerate(CASES)])
@given(seed=st.integers(0, 10**6))
def test_the_kernels_give_the_values_of_torch_topk(shape, k, dtype, largest, seed):
    """Torch does not say which of equal values it takes, so the indices are held to the reference's."""
    scores = tensors(original := any_scores(seed, shape, dtype))
    with recording_kernels() as seen:
        got = topk(scores, k, largest=largest)
    assert seen and type(got) is torch.return_types.topk and got.indices.dtype == torch.int64
    assert_same(got.values, torch.topk(scores.cpu(), k, largest=largest).values)
    assert_same(bits_of(arrays(got.values)), np.take_along_axis(bits_of(original), arrays(got.indices), -1))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        assert_same(got.indices, like.TOP_K_LIKE.reference(original, k, "torch", largest)[1])


def distinct(*shape, dtype=torch.float32):
    count = int(np.prod(shape))
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)).reshape(shape).to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("make", "k", "dim", "is_ours"),
    [
        (lambda: distinct(2, 5, 200)[:, -1], 8, 1, True),
        (lambda: distinct(2, 200).T, 8, 0, True),
        (lambda: torch.nn.Parameter(distinct(2, 200)), 8, -1, True),
        (lambda: distinct(200, 2), 8, 0, False),
        (lambda: distinct(2, 200, dtype=torch.int64), 8, -1, False),
        (lambda: distinct(2, 200, dtype=torch.float64), 8, -1, False),
        (lambda: distinct(2, 200)._neg_view(), 8, -1, False),
        (lambda: distinct(2, 200), 0, -1, False),
        (lambda: distinct(0, 200), 8, -1, False),
        (lambda: distinct(40000), 4097, 0, False),
        (lambda: distinct(5000), 1025, 0, False),
        (lambda: distinct(), 1, 0, False),
    ],
)
def test_other_dimensions_and_calls_that_are_handed_to_torch(make, k, dim, is_ours):
    with recording_kernels() as seen:
        got, want = topk(make(), k, dim), torch.topk(make(), k, dim)
    assert all(map(torch.equal, got, want)) and bool(seen) == is_ours
    assert all(x.is_contiguous() for x in got)


def test_out_and_unsorted():
    x, out = distinct(2, 200), (torch.empty(0, device=DEVICE), torch.empty(0, dtype=torch.int64, device=DEVICE))
    assert topk(x, 8, out=out).values is out[0] and torch.equal(out[1], x.topk(8).indices)
    assert torch.equal(topk(input=x, k=8, sorted=False).indices.sort().values, out[1].sort().values)


def overwriting(f, x):
    values = f(y := x.requires_grad_() * 1)
    y.zero_()
    return torch.autograd.grad(values.sum(), x)


def dual(f, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(f(torch.autograd.forward_ad.make_dual(x, x + 1)))


def compiled_gradient(f, x):
    torch.compiler.reset()
    values = torch.compile(f, fullgraph=True, dynamic=True, backend="inductor" if ON_GPU else "aot_eager")
    return [(y := values(part.requires_grad_()), torch.autograd.grad(y.sum(), part)) for part in (x, x[:3].detach())]


TRANSFORMS = {
    "backward": overwriting,
    "twice": lambda f, x: torch.autograd.functional.hvp(lambda x: (f(x) ** 2).sum(), x, x),
    "forward": dual,
    "vmap": lambda f, x: torch.vmap(f, 1)(x.reshape(2, 2, -1)),
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x + 1,)),
    "make_fx": lambda f, x: make_fx(f)(x)(-x),
    "compile": compiled_gradient,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_torchs_transformations(name):
    def results(function):
        weighted = lambda x: function(x, 8).values * function(x, 8).indices  # noqa: E731
        return [x.detach() for x in torch.utils._pytree.tree_leaves(TRANSFORMS[name](weighted, distinct(4, 200)))]

    with recording_kernels() as seen:
        assert_same(results(topk), results(torch.topk))
    assert seen


def test_the_custom_op_passes_torchs_own_checks():
    torch.library.opcheck(torch.ops.pallas_kernels.topk, (distinct(2, 200), 8, True))


def test_a_real_model_samples_the_same_tokens(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "torch_sampling.py"))
    try:
        example["transformers"].AutoConfig.from_pretrained(example["MODEL"])
    except OSError:
        pytest.skip("the model cannot be downloaded")
    with recording_kernels() as seen:
        example["main"](12)
    theirs, ours, verdict = (
        line.partition(example["PROMPT"])[2] or line for line in capsys.readouterr().out.splitlines()
    )
    assert seen and ours == theirs and len(ours.split()) > 6 and verdict == "The tokens are the same."
