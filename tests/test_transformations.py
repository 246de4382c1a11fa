"""Every op under each of JAX's transformations, with the kernels and with XLA.

The mesh has two host devices, or the one GPU. `test_xla_programs` compiles for several GPUs.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from pallas_kernels import dispatch
from pallas_kernels.gpu.devices import A100
from tests.agreement import assert_agree
from tests.calls import CALLS
from tests.fp8 import support as fp8_support
from tests.support import AUTO, COLLECTIVE, EXPLICIT, ON_GPU, arrays, assert_same, ints, problem, random_scores

LAYER = vars(problem([300, 65], 320))
EVERY = CALLS | {
    "top_k": CALLS["top_k"] | dict(order="score"),
    "dequantize_fp4": {name: x[:2] for name, x in CALLS["dequantize_fp4"].items()},
    "fp4_scores": LAYER,
    "keep_tails": CALLS["keep_tails"] | dict(candidates=CALLS["keep_tails"]["candidates"][:, :4]),
    "select_dense": LAYER | dict(k=20),
}
ONLY_XLA = ["dequantize_fp4", "kda_prefill", "gdn_prefill"]
if ON_GPU:  # Kernels in tiles are slow to interpret.
    del ONLY_XLA[1:]
    EVERY["index_scores"] = vars(fp8_support.problem([300, 65], 320))
BY_ROW = dict.fromkeys(
    ["scores", "lengths", "x", "payload", "scales", "q", "weights", "candidates", "requests", "positions"], 0
) | dict(starts=0, picks=0, blocks=1)
ROW_AXES = {name: BY_ROW for name in EVERY if not name.startswith(("kda", "gdn", "store", "keep"))}
ROW_AXES |= {"local_best_blocks": {"scores": 1}, "merge_best_blocks": {"candidates": 2}}
ROW_AXES |= {"sparse_attention": dict(q=0, slots=0, extra_slots=0)}


@dataclasses.dataclass
class Case:
    """An op as a function of the list of its arrays."""

    name: str
    implementation: str | None

    def __post_init__(self):
        self.leaves, self.tree = jax.tree.flatten_with_path(EVERY[self.name])
        self.places = [i for i, (_, x) in enumerate(self.leaves) if isinstance(x, np.ndarray)]
        self.arrays = [jnp.asarray(self.leaves[i][1]) for i in self.places]
        last = [jax.tree_util.keystr(self.leaves[i][0][-1:], simple=True) for i in self.places]
        self.row_axes = list(map(ROW_AXES.get(self.name, {}).get, last))

    def function(self, xs):
        given = dict(zip(self.places, xs, strict=True))
        arguments = self.tree.unflatten([given.get(i, x) for i, (_, x) in enumerate(self.leaves)])
        return getattr(pk, self.name)(**arguments, implementation=self.implementation)

    @functools.cached_property
    def plain(self):
        return self.function(self.arrays)

    @functools.cached_property
    def others(self):
        """Another call of the same shapes: only the first float array differs, or else the first array."""
        i = next((i for i, x in enumerate(self.arrays) if jnp.issubdtype(x.dtype, jnp.floating)), 0)
        return i, [jnp.flip(x, -1) if j == i else x for j, x in enumerate(self.arrays)]

    def assert_gives(self, got, want=None):
        assert_agree(self.name, EVERY[self.name], *arrays((got, self.plain if want is None else want)))

    def assert_gives_both(self, got):
        for i, want in enumerate((self.plain, self.function(self.others[1]))):
            self.assert_gives(jax.tree.map(lambda x, i=i: np.asarray(x)[i], got), want)

    def stacked(self):
        return [jnp.stack(pair) for pair in zip(self.arrays, self.others[1], strict=True)]


def mesh_of(kind):
    return jax.make_mesh((min(jax.device_count(), 2),), ("d",), (kind,))


def under_vmap(case):
    i, both = case.others[0], case.stacked()
    one_mapped = jax.vmap(lambda x: case.function([*case.arrays[:i], x, *case.arrays[i + 1 :]]), 1)
    case.assert_gives_both(jax.jit(one_mapped)(both[i].swapaxes(0, 1)))


def under_scan(case):
    case.assert_gives_both(lax.scan(lambda _, xs: (None, case.function(xs)), None, case.stacked())[1])


def gradient(case):
    """Integer results scale an input, as indices do when they gather from it."""

    def loss(xs):
        total = lambda tree: sum(jnp.nan_to_num(x.astype(np.float32), True, 0, 0, 0).mean() for x in tree)  # noqa: E731
        return total(jax.tree.leaves(case.function(xs))) + total(xs)

    return lambda xs: [x for x in jax.grad(loss, allow_int=True)(xs) if x.dtype != jax.dtypes.float0]


@functools.cache
def gradient_of_xla(name):
    return jax.jit(gradient(case := Case(name, "xla")))(case.arrays)


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        a, b = np.float32(a), np.float32(b)
        np.testing.assert_allclose(a, b, rtol=2**-6, atol=2**-7 * np.nanmax(np.abs(b), initial=0))


def under_grad(case):
    assert_close(jax.jit(gradient(case))(case.arrays), gradient_of_xla(case.name))


def under_shard_map(case):
    def shard(xs):
        xs = [x[0] for x in xs]
        return jax.tree.map(lambda x: x[None], (case.function(xs), gradient(case)(xs)))

    mesh = mesh_of(AUTO)
    copies = [jnp.stack([x] * mesh.size) for x in case.arrays]
    both = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")))(copies)
    results, gradients = jax.tree.map(lambda x: np.asarray(x)[-1], both)
    case.assert_gives(results)
    assert_close(gradients, gradient_of_xla(case.name))


def under_sharded_jit(case, kind):
    mesh = mesh_of(kind)
    specs = [jax.P() if axis is None else jax.P(*[None] * axis, "d") for axis in case.row_axes]
    if case.name not in ROW_AXES:  # Whatever is sharded must be gathered.
        i = next(i for i, x in enumerate(case.arrays) if x.ndim and x.shape[-1] % 2 == 0)
        specs[i] = jax.P(*[None] * (case.arrays[i].ndim - 1), "d")
    sharded = jax.device_put(case.arrays, [jax.NamedSharding(mesh, x) for x in specs])
    compiled = jax.jit(case.function).lower(sharded).compile()
    case.assert_gives(compiled(sharded))
    if case.name in ROW_AXES and (kind is EXPLICIT or case.implementation == "xla"):  # See `primitive._lower`.
        assert not COLLECTIVE.search(compiled.as_text())


def under_export(case):
    """For a GPU, whether this host has one or not; and with any number of rows."""
    (rows,) = jax.export.symbolic_shape("rows")
    shapes = [
        jax.ShapeDtypeStruct([rows if i == axis else size for i, size in enumerate(x.shape)], x.dtype)
        for x, axis in zip(case.arrays, case.row_axes, strict=True)
    ]
    token = dispatch.forced_target.set(None)
    try:
        leaves = jax.jit(lambda xs: jax.tree.leaves(case.function(xs)))
        platforms = ["cuda"] + ["cpu"] * (case.implementation == "xla")
        exported = jax.export.export(leaves, platforms=platforms)(shapes)
    finally:
        dispatch.forced_target.reset(token)
    assert ("mosaic_gpu" in exported.mlir_module()) == (case.implementation == "pallas")
    if ON_GPU or case.implementation == "xla":
        case.assert_gives(jax.tree.structure(case.plain).unflatten(exported.call(case.arrays)))


TRANSFORMATIONS = {
    "jit": lambda case: case.assert_gives(jax.jit(case.function)(case.arrays), Case(case.name, "xla").plain),
    "grad": under_grad,
    "vmap": under_vmap,
    "scan": under_scan,
    "shard_map": under_shard_map,
    "automatic mesh": functools.partial(under_sharded_jit, kind=AUTO),
    "explicit mesh": functools.partial(under_sharded_jit, kind=EXPLICIT),
    "export": under_export,
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize(
    ("name", "implementation"),
    [(name, x) for name in EVERY for x in ("xla", "pallas") if x == "xla" or name not in ONLY_XLA],
)
def test_an_op_under_a_transformation(kernels, name, implementation, transformation):
    TRANSFORMATIONS[transformation](Case(name, implementation))


def test_vmaps_over_rows_make_one_launch(kernels):
    scores, lengths = random_scores(0, 24, 300, np.float32).reshape(2, 3, 4, 300), ints(300, 5, 77, 0)
    thrice = jax.jit(jax.vmap(jax.vmap(jax.vmap(lambda x, n: pk.top_k(x, 9, n)), (0, None)), (0, None)))
    assert_same(thrice(scores, lengths), pk.reference.top_k(scores, 9, np.tile(lengths, 6)))
    assert "stablehlo.while" not in thrice.lower(scores, lengths).as_text()


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_any_leading_axis_may_be_sharded_and_a_request_is_never_split(kind):
    mesh, scores = mesh_of(kind), random_scores(0, 6, 300, np.float32).reshape(3, 2, 300)
    shard = lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))  # noqa: E731
    given = shard(scores, None, "d"), shard(ints([300, 5], [77, 0], [9, 10]), None, "d")
    values = lambda x, n: pk.top_k(x, 9, n, return_values=True)[0]  # noqa: E731
    with jax.set_mesh(mesh):
        for function in values, jax.vmap(values), jax.grad(lambda x, n: values(x, n).clip(-1, 1).sum()):
            compiled = jax.jit(function).lower(*given).compile()
            assert not COLLECTIVE.search(compiled.as_text())
            assert_same(compiled(*given), function(*map(shard, arrays(given))))
    assert_same(jax.jit(values)(*map(shard, arrays(given))), values(*arrays(given)))
    drafts = LAYER | dict(table=dataclasses.replace(LAYER["table"], requests=ints(1, 1)), rows_per_request=2)
    assert_same(pk.fp4_scores(**drafts | dict(q=shard(LAYER["q"], "d"))), pk.fp4_scores(**drafts))


def test_a_symbolic_number_of_rows_runs_in_slabs(kernels, monkeypatch):
    """A host callback cannot be exported, so the interpreter is told that every size is symbolic."""
    monkeypatch.setattr(jax.export, "is_symbolic_dim", lambda size: size in (5, 7))
    scores, lengths = random_scores(0, 35, 200, np.float32).reshape(5, 7, 200), ints(*range(35)).reshape(5, 7)
    select = jax.jit(lambda x, n: pk.top_k(x, 8, n))
    assert "stablehlo.while" in select.lower(scores, lengths).as_text()
    assert_same(select(scores, lengths), pk.reference.top_k(scores, 8, lengths))


def test_the_platform_decides_and_not_the_default_device():
    def program(platforms, shape=(4, 300), **options):
        select = jax.jit(lambda x: pk.top_k(x, 9, **options))
        return jax.export.export(select, platforms=platforms)(jax.ShapeDtypeStruct(shape, np.float32)).mlir_module()

    assert "mosaic_gpu" in program(["cuda"]) and "mosaic_gpu" not in program(["cpu", "tpu"])
    assert "mosaic_gpu" in (both := program(["cpu", "cuda"])) and "top_k" in both
    with dispatch.targeting(A100, interpreted=False):
        assert "mosaic_gpu" in program(["cuda"])
    with pytest.raises(ValueError, match="need an NVIDIA GPU, and JAX is using tpu"):
        program(["tpu"], implementation="pallas")
    any_width = jax.export.symbolic_shape("4, width", constraints=["width >= 9"])
    with pytest.warns(UserWarning, match="only independent rows may be symbolic, so it uses XLA"):
        assert "mosaic_gpu" not in program(["cuda"], any_width)
    with pytest.raises(ValueError, match="only independent rows may be symbolic"):
        program(["cuda"], any_width, implementation="pallas")
