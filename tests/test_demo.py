"""The demo, and the examples in the README and the docs."""

import re

import pytest
from support import ON_GPU, ROOT, run_python

import pallas_kernels as pk
from pallas_kernels import demo

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def test_the_demo_finds_its_matches_and_names_its_implementation():
    output = run_python("-m", "pallas_kernels", "demo")
    assert len(re.findall(r"found (\d+) of \1 planted", output)) == 8
    assert ("Implementation: pallas" if ON_GPU else "uses plain XLA on a shorter context") in output


def test_the_demo_fails_if_a_layer_is_wrong(monkeypatch, capsys):
    select = pk.select_dense
    monkeypatch.setattr(pk, "select_dense", lambda q, *rest, **options: select(-q, *rest, **options))
    assert not demo.run(1, 3000, "xla")
    assert "layer 0  dense     found 0 of 24" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
