"""The report, the demo, and the examples in their folder, the README and the docs."""

import re

import jax
import pytest
from support import ON_GPU, ROOT, run_python

import pallas_kernels as pk
from pallas_kernels import demo, reference

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def test_the_demo_finds_its_matches_and_names_its_implementation():
    output = run_python("-m", "pallas_kernels", "demo")
    assert len(re.findall(r"found (\d+) of \1 planted", output)) == 8
    assert ("Implementation: pallas" if ON_GPU else "uses plain XLA on a shorter context") in output


def test_the_report_names_every_ops_implementation():
    output = run_python("-m", "pallas_kernels")
    chosen = dict(re.findall(r"^(\w+) +(pallas|xla) +\S", output, re.MULTILINE))
    assert chosen == {name: "pallas" if ON_GPU and name != "dequantize_fp4" else "xla" for name in reference.__all__}
    assert f"jax {jax.__version__}" in output and jax.devices()[0].device_kind in output


def test_the_jax_example():
    assert f"48 steps with {'pallas' if ON_GPU else 'xla'}" in run_python(ROOT / "examples" / "jax_decode_loop.py")


def test_the_torch_example():
    output = run_python(ROOT / "examples" / "torch_speculative_loop.py")
    assert f"6 rounds, {'in a CUDA graph' if ON_GPU else 'eagerly'}" in output


def test_the_demo_fails_if_a_layer_is_wrong(monkeypatch, capsys):
    select = pk.select_dense
    monkeypatch.setattr(pk, "select_dense", lambda q, *rest, **options: select(-q, *rest, **options))
    assert not demo.run(1, 3000, "xla")
    assert "layer 0  dense     found 0 of 24" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
