"""The report, the demo, and the examples in their folder, the README and the docs."""

import re

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels import demo, reference
from tests.support import ON_GPU, ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_demo_finds_its_matches_and_names_its_implementation():
    output = run_python("-m", "pallas_kernels", "demo")
    assert len(re.findall(r"found (\d+) of \1 planted", output)) == 8
    assert ("Implementation: pallas" if ON_GPU else "uses plain XLA on a shorter context") in output


def test_the_report_names_every_ops_implementation():
    output = run_python("-m", "pallas_kernels")
    chosen = dict(re.findall(r"^(\w+) +(pallas|xla) +\S", output, re.MULTILINE))
    names = *reference.__all__, "drop_in"
    assert chosen == {name: "pallas" if ON_GPU and name != "dequantize_fp4" else "xla" for name in names}
    assert f"jax {jax.__version__}" in output and jax.devices()[0].device_kind in output


def test_the_jax_example():
    assert f"48 steps with {'pallas' if ON_GPU else 'xla'}" in run_python(ROOT / "examples" / "jax_decode_loop.py")


def test_the_example_of_a_whole_layer():
    for name in "delta", "sparse":
        assert "of one prefill's" in run_python(ROOT / "examples" / f"jax_{name}_layer.py")


def test_the_torch_example():
    output = run_python(ROOT / "examples" / "torch_speculative_loop.py")
    assert f"6 rounds, {'in a CUDA graph' if ON_GPU else 'eagerly'}" in output


def test_the_demo_fails_if_a_layer_is_wrong(monkeypatch, capsys):
    select = pk.select_dense
    monkeypatch.setattr(pk, "select_dense", lambda q, *rest, **options: select(-q, *rest, **options))
    assert not demo.run(1, 3000, "xla")
    assert "layer 0  dense     found 0 of 24" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def test_the_tutorials_excerpts_are_from_its_source():
    excerpts = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "adding-an-op.md").read_text(), re.DOTALL)
    source = (ROOT / "pallas_kernels" / "tutorial.py").read_text()
    assert excerpts and all(" ".join(x.split()) in " ".join(source.split()) for x in excerpts)


def test_every_link_leads_somewhere_and_every_op_has_a_page():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        return {f"{slug}-{n}" if (n := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
    titles = "".join(page.read_text().partition("\n")[0] for page in PAGES if page.parent.name == "ops")
    assert sorted(re.findall(r"`(\w+)`", titles)) == reference.__all__
