"""Imports run one way, and a type checker can follow a call."""

import ast
import inspect
import re

import pytest

import pallas_kernels as pk
from pallas_kernels import bridge, reference
from pallas_kernels.bridge.functions import signature_for_torch
from tests.support import ROOT

LEVELS = [
    "source",
    "gpu",
    "axes batching checks dispatch flat_call groups indices op partitioning primitive ranks records "
    "reference scalars schedule tables targets",
    "topk",
    "scoring delta drop_in",
    "fp4 fp8 kda gdn blocks attention tutorial",
    "indexer",
    "__init__ api plugins",
    "bridge",
    "bridge.sglang bridge.transformers bridge.vllm demo report selfcheck",
    "__main__",
]
"""A part may import those of earlier lines. Only the shared modules may also import one another."""
LEVEL = {part: i for i, line in enumerate(LEVELS) for part in line.split()}
PACKAGE = ROOT / "pallas_kernels"


def part_of(names):
    return next((part for part in (".".join(names[:2]), *names[:1]) if part in LEVEL), "__init__")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (part_of(names[1:]) for names in modules if names[0] == "pallas_kernels")


def test_imports_run_one_way():
    paths = [folder / name for folder, _, names in PACKAGE.walk(follow_symlinks=True) for name in names]
    edges = {
        (part_of(path.relative_to(PACKAGE).with_suffix("").parts), target)
        for path in paths
        if path.suffix == ".py" and path != PACKAGE / "__init__.py"
        for target in imported(path)
    }
    assert {path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"} <= LEVEL.keys() and ("bridge", "indexer") in edges
    allowed = {(a, b) for a, b in edges if a == b or LEVEL[a] > LEVEL[b] or LEVEL[a] == LEVEL[b] == LEVEL["op"]}
    assert edges == allowed


@pytest.mark.parametrize("name", reference.__all__)
def test_a_torch_function_has_the_arguments_of_its_jax_function(name):
    def described(signature):
        return [
            (
                x.name,
                x.kind,
                x.default,
                None if x.name in ("out", "group") else re.sub(r"jax.Array|torch.Tensor", "array", str(x)),
            )
            for x in signature.parameters.values()
        ]

    written = inspect.signature(getattr(bridge, name))
    assert described(written) == described(signature_for_torch(getattr(pk, name), "out" in written.parameters))
    assert getattr(bridge, name).__doc__.startswith(inspect.getdoc(getattr(pk, name)))
