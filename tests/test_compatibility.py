"""Programs and data of the first release, commit a90144f, keep working."""

import json
import pkgutil

import jax
import pytest
import torch

import pallas_kernels.bridge  # noqa: F401 - it defines the custom ops
from tests import released
from tests.kda.support import assert_close
from tests.support import BOTH, ROOT, Ops, assert_same, golden, run_python

GOLDEN = ROOT / "tests" / "golden"
NAMES = json.loads((GOLDEN / "released_names.json").read_text())


def still_fits(old, new):
    """Whether each call that suited the old parameters means the same to the new."""
    in_order = [x for x in old if x[1] == "POSITIONAL_OR_KEYWORD"]
    by_name, added = {x[0]: x for x in new}, [x for x in new if x[0] not in [y[0] for y in old]]
    return (
        [x[:2] for x in new[: len(in_order)]] == [x[:2] for x in in_order]
        and all(name in by_name and default in (None, by_name[name][2]) for name, _, default in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_every_name_keeps_its_place_and_its_parameters():
    assert len(NAMES) > 70
    for name, old in NAMES.items():
        module, _, member = name.partition(":")
        assert member in pkgutil.resolve_name(module).__all__
        assert still_fits(old, released.parameters(pkgutil.resolve_name(name))), name


def test_every_documented_module_keeps_its_names():
    for module, *names in map(str.split, (GOLDEN / "released_modules.txt").read_text().splitlines()):
        assert names and set(names) <= set(dir(pkgutil.resolve_name(module))), module


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: 0, True),
        (lambda a, c=2, b=1, *, d=3: 0, False),
        (lambda a, b=1, *, d=4: 0, False),
        (lambda a, b=1, *, d=3, e: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_which_changes_break_a_signature(new, fits):
    assert still_fits(released.parameters(lambda a, b=1, *, d=3: 0), released.parameters(new)) == fits


def test_the_custom_ops_schemas_still_fit():
    for old in map(torch._C.parse_schema, (GOLDEN / "custom_ops.txt").read_text().splitlines()):
        overloads = getattr(torch.ops.pallas_kernels, old.name.removeprefix("pallas_kernels::"))
        assert getattr(overloads, old.overload_name or "default")._schema.is_backward_compatible_with(old), old


def test_the_command_line_and_the_setting(tmp_path):
    report = run_python("-m", "pallas_kernels", PALLAS_KERNELS_CACHE_DIR=str(tmp_path))
    assert all(f"\n{line}" in f"\n{report}" for line in ("Device: ", "Versions: ", f"Cache:    {tmp_path}", "top_k "))
    demo = run_python("-m", "pallas_kernels", "demo", "--requests", "1", "--context", "512")
    assert "for 1 requests of 512 tokens" in demo


def test_an_op_written_from_the_first_manual_still_runs():
    run_python(GOLDEN / "released_adding_an_op.txt")  # It asserts its own results.


@BOTH
@pytest.mark.parametrize("kind", ["snapshots", "ring"])
def test_stored_caches_and_pools_are_read_and_written_as_they_were(kernels, kind, implementation):
    ops, stored = Ops("torch", implementation), golden("released_pools")
    written = released.write(ops, kind)
    tree = jax.tree.structure((written, (0, 0)))
    pools, (scores, out) = tree.unflatten([stored[f"{kind}{i}"] for i in range(tree.num_leaves)])
    got = released.read(ops, *pools)
    assert_same((written[0], got[0]), (pools[0], scores))
    assert_close((written[1:], got[1]), (pools[1:], out))
