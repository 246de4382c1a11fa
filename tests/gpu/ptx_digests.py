"""A digest of each definition in the modules that emit PTX, as a GPU last confirmed them.

Without a GPU only the twins run, so a wrong instruction would pass. `pytest --record-ptx` rewrites the record, if the
suite passes on a GPU.
"""

import ast
import hashlib

from tests.support import ROOT

RECORD = ROOT / "tests" / "golden" / "ptx_digests.txt"
PRIMITIVES = ROOT / "pallas_kernels" / "gpu" / "ptx.py"


def emits_ptx(path):
    imports = [x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ImportFrom)]
    return any(x.module.endswith("gpu.ptx") and {"ptx", "int_op"} & {name.name for name in x.names} for x in imports)


MODULES = [path for path in sorted((ROOT / "pallas_kernels").rglob("*.py")) if emits_ptx(path)]


def of_source(module, source):
    """By definition. Comments, docstrings and formatting do not count."""
    tree, texts = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(getattr(node, "body", None), list):
            node.body = [x for x in node.body if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    for owner, node in [(module, x) for x in tree.body if not isinstance(x, ast.Import | ast.ImportFrom)]:
        members = (
            [(f"{owner}.{node.name}", x) for x in node.body] if isinstance(node, ast.ClassDef) else [(owner, node)]
        )
        for scope, member in members:
            name = f"{scope}.{member.name}" if isinstance(member, ast.FunctionDef) else scope
            texts[name] = texts.get(name, "") + ast.unparse(member)
    return {name: hashlib.sha256(text.encode()).hexdigest()[:12] for name, text in texts.items()}


def current():
    return {name: x for path in [*MODULES, PRIMITIVES] for name, x in of_source(path.stem, path.read_text()).items()}


def recorded():
    return dict(map(str.split, RECORD.read_text().splitlines()))


def record():
    RECORD.write_text("".join(f"{name} {digest}\n" for name, digest in current().items()))
