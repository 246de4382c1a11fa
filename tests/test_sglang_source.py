"""Holds the adapters and the tests' stand-ins against SGLang's source without importing it."""

import ast
import importlib.metadata
import inspect
import os
import pathlib
import re
import textwrap
import tomllib

import pytest
from sglang_support import DECODE_FIELDS, PREFILL_FIELDS, SHARED_FIELDS
from support import ROOT

from pallas_kernels.bridge.sglang import indexers, plugin

SOURCE = pathlib.Path(os.environ.get("SGLANG_SOURCE", ROOT / ".tools" / "sglang"))
pytestmark = pytest.mark.skipif(
    "SGLANG_SOURCE" not in os.environ and not SOURCE.exists(), reason="needs SGLang's source; see `make compat`"
)
ATTENTION = "sglang.srt.layers.attention"
TYPES = f"{ATTENTION}.dsv4.v41_indexer.types"


def find(path):
    """The definition of a dotted name."""
    parts, folder = path.split("."), SOURCE
    while (folder / parts[0]).is_dir():
        folder /= parts.pop(0)
    file = folder / f"{parts.pop(0)}.py" if (folder / f"{parts[0]}.py").exists() else folder / "__init__.py"
    node = ast.parse(file.read_text())
    for name in parts:
        node = next(x for x in node.body if getattr(x, "name", None) == name)
    return node


def signature(node):
    """Without annotations."""
    for argument in (*node.args.args, *node.args.kwonlyargs):
        argument.annotation = None
    return ast.unparse(node.args)


def our_signature(function):
    return signature(ast.parse(textwrap.dedent(inspect.getsource(function))).body[0])


def members(path):
    """A class's fields, methods and the attributes that it sets."""
    node = find(path)
    assigned = set(re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", ast.unparse(node)))
    return assigned | {getattr(x, "name", None) or getattr(getattr(x, "target", None), "id", None) for x in node.body}


def test_the_version_and_the_entry_point():
    assert [x.version for x in importlib.metadata.distributions(name="sglang", path=[str(SOURCE)])] == [plugin.VERSION]
    ((group, entries),) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"].items()
    assert f'GENERAL_PLUGINS_GROUP = "{group}"' in (SOURCE / "sglang/srt/plugins/__init__.py").read_text()
    assert importlib.metadata.EntryPoint("", *entries.values(), group).load() is plugin.register


@pytest.mark.parametrize(("path", "adapter"), [x for family in plugin.TARGETS.values() for x in family.items()])
def test_signatures(path, adapter):
    assert our_signature(adapter) == signature(find(path))


@pytest.mark.parametrize(
    ("ours", "theirs", "methods"),
    [
        (
            indexers.FullTopKIndexer,
            f"{ATTENTION}.dsv4.v41_indexer.full_topk.FullTopKIndexer",
            "topk_prefill topk_decode",
        ),
        (indexers.CandidateIndexer, f"{TYPES}.PrefillCandidates", "publish_prefill consume_prefill"),
        (indexers.CandidateIndexer, f"{TYPES}.DecodeCandidates", "publish_decode consume_decode"),
        (indexers.Publication, f"{TYPES}.CandidateMetadata", "tail"),
    ],
)
def test_methods(ours, theirs, methods):
    for name in methods.split():
        assert our_signature(getattr(ours, name)) == signature(find(f"{theirs}.{name}"))


@pytest.mark.parametrize(("name", "fields"), [("DecodeInputs", DECODE_FIELDS), ("PrefillInputs", PREFILL_FIELDS)])
def test_the_stand_in_inputs_have_the_real_fields(name, fields):
    assert members(f"{TYPES}.{name}") - {None, "reset_outputs"} == {*SHARED_FIELDS, *fields, "out_page_indices"}


@pytest.mark.parametrize(
    ("path", "used"),
    [
        (f"{TYPES}.RowShard", "group rank world"),
        (f"{ATTENTION}.dsv4.metadata.PagedIndexerMetadata", "page_table compressed_page_size rows_per_request"),
        (f"{ATTENTION}.dsv4.dsv41_sparse.DeepseekV41Indexer", "queries head_weights index_topk"),
        (f"{ATTENTION}.dsv4.v41_indexer.full_topk.FullTopKIndexer", "use_deep_gemm_decode"),
        (f"{ATTENTION}.minimax_sparse_ops.indexer_cp.MiniMaxIndexerCP", "group rank world"),
        ("sglang.srt.distributed.parallel_state.GroupCoordinator", "all_gather_into_tensor"),
        ("sglang.srt.mem_cache.deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool", "get_index_k_with_scale_buffer"),
        (
            "sglang.srt.mem_cache.memory_pool.MambaPool.State",
            "conv temporal replayssm_rawk replayssm_rawv replayssm_g replayssm_beta",
        ),
        ("sglang.srt.mem_cache.memory_pool.MambaPool.SpeculativeState", "intermediate_ssm intermediate_conv_window"),
    ],
)
def test_what_the_adapters_read_exists(path, used):
    assert set(used.split()) <= members(path)


def test_the_indexer_takes_positions_beside_its_table():
    queries = find(f"{ATTENTION}.dsv4.dsv41_sparse.DeepseekV41Indexer.queries")
    assert signature(queries) == "self, q_lora, freqs, positions=None"
