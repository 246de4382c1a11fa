"""Lets SGLang start on a host that has its Python sources but lacks some of its compiled packages.

`install` does nothing for a package that is there. In place of one that is not, every name can be imported. The few
kernels of `substitutes` then run, and any other raises as soon as it is handed a tensor.
"""

import functools
import importlib.abc
import importlib.util
import os
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from bench.models import substitutes

OF_GRAMMARS = "xgrammar", "llguidance"
"""vLLM imports these too."""
PACKAGES = "sgl_kernel", "sgl_fa3", "flashinfer", "flash_mla", "deep_gemm", "cutlass", "tilelang", *OF_GRAMMARS
_SWITCHES = {
    "sgl_kernel": {"SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"},
    "sgl_fa3": {"SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0"},
    "flashinfer": {"SGLANG_IS_FLASHINFER_AVAILABLE": "false"},
    "tilelang": {f"SGLANG_OPT_{x}": "0" for x in ("USE_TILELANG_MHC_PRE", "FUSE_MHC_POST_PRE", "DEEPGEMM_HC_PRENORM")},
}
"""SGLang's own ways round a package."""


class _Absent(type):
    """Whatever an absent package would export. It is a class, since SGLang subclasses and annotates with such names."""

    def __getattr__(cls, name: str) -> Any:
        return _member(cls.__name__, name)

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if any(torch.is_tensor(x) for x in (*args, *kwargs.values())):
            raise NotImplementedError(f"{cls.__name__} is not installed, and has no stand-in")
        return cls  # A decorator or a constructor, run at import.

    def __get_pydantic_core_schema__(cls, *_: Any) -> dict[str, str]:
        return {"type": "any"}


def _member(owner: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return substitutes.BY_NAME.get(name) or _Absent(f"{owner}.{name}", (), {})


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, folders: dict[str, list[str]]) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if (folders := self.folders.get(name.partition(".")[0])) is None:
            return None
        # SGLang builds its own kernels against the CUTLASS headers that it finds beside a package's first file.
        spec = ModuleSpec(name, self, origin=os.path.join(folders[0], "__init__.py") if folders else None)
        spec.submodule_search_locations = folders
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_member, module.__name__)


@functools.cache
def install(packages: tuple[str, ...] = PACKAGES) -> tuple[str, ...]:
    """Returns the packages that are stood in for. A folder that holds only headers does not count as a package."""
    specs = {name: importlib.util.find_spec(name) for name in packages}
    folders = {
        name: list(spec.submodule_search_locations or ()) if spec else []
        for name, spec in specs.items()
        if spec is None or spec.origin is None
    }
    sys.meta_path.insert(0, _Importer(folders))
    for name in folders:
        os.environ.update(_SWITCHES.get(name, {}))
    return tuple(folders)


def register_with_vllm(architectures: Sequence[str]) -> None:
    """Loads the models' classes here. Otherwise vLLM inspects them in another process, which has no stand-ins."""
    registry = importlib.import_module("vllm.model_executor.models").ModelRegistry
    for name in architectures:
        registry.register_model(name, registry.models[name].load_model_cls())
