"""Every op as `torch.ops.pallas_kernels.NAME`, which is what a function of `api` becomes under `torch.compile`.

A schema follows from the function's signature. A record becomes its class's name and its members, and an argument
that may be a number or a tensor becomes two. The default overload returns new tensors, and `.out` fills given ones.
Arguments that an op gains after its first release come last of all, with their defaults, so that older calls still fit.
So a cache of any format is its first array, with `cache_kind` and `cache_scales` among those.
"""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch

from pallas_kernels.bridge import arguments, runtime
from pallas_kernels.gpu.buffer import span
from pallas_kernels.op import Op, returned
from pallas_kernels.records import Fp8Cache, Keys, Selection

_library = torch.library.Library("pallas_kernels", "DEF")
_TYPES: dict[Any, str] = {torch.Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_CACHE_PARTS = {"cache_kind": "fp4", "cache_scales": None}


def _alternatives(annotation: Any) -> list[Any]:
    annotation = getattr(annotation, "__value__", annotation)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [x for member in typing.get_args(annotation) for x in _alternatives(member)]
    origin = typing.get_origin(annotation)
    return [str if origin is typing.Literal else origin or annotation]


@dataclasses.dataclass(frozen=True)
class _Argument:
    """One argument of a function, and its parts in the schema as (name, type)."""

    name: str
    parts: tuple[tuple[str, str], ...]
    records: dict[str, type]

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> "_Argument":
        name, kinds = parameter.name, _alternatives(parameter.annotation)
        optional, kinds = "?" * (types.NoneType in kinds), [x for x in kinds if x is not types.NoneType]
        if isinstance(kinds[0], typing.TypeVar):  # A `KeyCache`.
            return cls(name, ((name, "Tensor"),), {})
        if dataclasses.is_dataclass(kinds[0]):
            fields = [field for kind in kinds for field in dataclasses.fields(kind)]
            members = {x.name: _TYPES.get(x.type, "SymInt") if x.metadata else "Tensor" for x in fields}
            parts = [(name, "str" + optional), *((f"{name}_{member}", f"{kind}?") for member, kind in members.items())]
            return cls(name, tuple(parts), {kind.__name__: kind for kind in kinds})
        if len(kinds) == 2:
            return cls(name, ((name, "SymInt?"), (f"{name}_tensor", "Tensor?")), {})
        return cls(name, ((name, _TYPES[kinds[0]] + optional),), {})

    def flatten(self, x: Any) -> list[Any]:
        if not self.records:
            return [x] if len(self.parts) == 1 else [None, x] if isinstance(x, torch.Tensor) else [x, None]
        members = [getattr(x, part[len(self.name) + 1 :], None) for part, _ in self.parts[1:]]
        name = next((name for name, kind in self.records.items() if isinstance(x, kind)), type(x).__name__)
        return [None if x is None else name, *members]

    def rebuild(self, flat: Iterator[Any]) -> Any:
        first, *rest = (next(flat) for _ in self.parts)
        if not self.records:
            return rest[0] if rest and first is None else first
        if first is None:
            return None
        if first not in self.records:
            raise TypeError(f"{self.name} must be a {' or a '.join(self.records)}, got {first}")
        members = dict(zip((part for part, _ in self.parts[1:]), rest, strict=True))
        kind = self.records[first]
        return kind(*(members[f"{self.name}_{field.name}"] for field in dataclasses.fields(kind)))


def _cache_in_parts(cache: Any) -> dict[str, Any]:
    if not isinstance(cache, Fp8Cache | Keys):
        return _CACHE_PARTS
    first, scales = (cache.pages, None) if isinstance(cache, Fp8Cache) else (cache.values, cache.scales)
    return dict(cache=first, cache_kind=type(cache).__name__, cache_scales=scales)


def _with_whole_cache(cache: Any, cache_kind: str, cache_scales: Any, **others: Any) -> dict[str, Any]:
    kinds = {"fp4": cache, "Fp8Cache": Fp8Cache(cache), "Keys": Keys(cache, cache_scales)}
    if cache_kind not in kinds:
        raise ValueError(f"cache_kind must be {' or '.join(map(repr, kinds))}, got {cache_kind!r}")
    return others | dict(cache=kinds[cache_kind])


def _with_default(name: str, x: str | int | None, annotation: Any) -> str:
    if x is None:
        return f"{_TYPES[_alternatives(annotation)[0]]}? {name}=None"
    return f'str {name}="{x}"' if isinstance(x, str) else f"SymInt {name}={x}"


def _leaves(results: Any) -> list[Any]:
    """With the members of a `Selection` that are None."""
    if isinstance(results, Selection):
        return [results.positions, results.slots]
    return [x for part in results for x in _leaves(part)] if isinstance(results, tuple) else [results]


def _arrange(op: Op, given: dict[str, Any], tensors: list[Any]) -> Any:
    """Gives tensors the structure of the op's results."""
    remaining = tensors[::-1]
    return op.results(lambda shape, dtype: remaining.pop(), **given)


def _refuse_mixed_views(name: str, pools: list[torch.Tensor]) -> None:
    """Torch cannot compile a graph that writes to interleaved inputs of two dtypes, and would not say what to do."""

    def extent(x: torch.Tensor) -> tuple[int | torch.SymInt, int | torch.SymInt]:
        return x.storage_offset() * x.itemsize, (x.storage_offset() + span(x.shape, x.stride())) * x.itemsize

    inputs = runtime.graph_inputs() if pools else []
    for pool in (x for x in inputs if any(x is pool for pool in pools)):
        for other in (x for x in inputs if x.dtype != pool.dtype and x.untyped_storage() is pool.untyped_storage()):
            if extent(pool)[0] < extent(other)[1] and extent(other)[0] < extent(pool)[1]:
                raise ValueError(
                    f"{name} holds views of one allocation as {pool.dtype} and {other.dtype}, which torch.compile "
                    "cannot update; replace each with torch.from_dlpack(view) beforehand, which copies nothing"
                )


@dataclasses.dataclass(frozen=True)
class CustomOp:
    op: Op
    function: Callable[..., Any]
    arguments: tuple[_Argument, ...]
    results: int
    """The most tensors that it makes. Those that a call lacks are empty."""
    later: dict[str, str | int | None]
    """The optional tensors, strings and integers that it has gained, with their defaults."""

    def schema(self, into: bool) -> str:
        parts = [(part, kind, x.name == self.op.updates) for x in self.arguments for part, kind in x.parts]
        parts += [(f"out{i}", "Tensor?", True) for i in range(self.results * into)]
        typed = [
            f"{kind.replace('Tensor', f'Tensor(a{i}!)') if written else kind} {part}"
            for i, (part, kind, written) in enumerate(parts)
        ]
        annotations = {x.name: x.annotation for x in inspect.signature(self.function).parameters.values()}
        typed += [_with_default(name, x, annotations.get(name, torch.Tensor)) for name, x in self.later.items()]
        return f"({', '.join(typed)}) -> ({', '.join(['Tensor'] * self.results * (not into))})"

    def flatten(self, given: dict[str, Any]) -> list[Any]:
        if "cache_kind" in self.later:
            given = given | _cache_in_parts(given["cache"])
        flat = [part for x in self.arguments for part in x.flatten(given[x.name])]
        out = [] if given["out"] is None else _leaves(given["out"])
        return flat + (out + [None] * (self.results - len(out)) if out else []) + [given[name] for name in self.later]

    def _rebuild(self, into: bool, flat: tuple[Any, ...]) -> tuple[dict[str, Any], list[Any]]:
        remaining = iter(flat)
        given = {x.name: x.rebuild(remaining) for x in self.arguments}
        out = [next(remaining) for _ in range(self.results * into)]
        given |= {name: next(remaining, default) for name, default in self.later.items()}
        return _with_whole_cache(**given) if "cache_kind" in given else given, out

    def _returned(self, tensors: list[torch.Tensor]) -> Any:
        tensors += [tensors[0].new_empty(0) for _ in range(self.results - len(tensors))]
        return tuple(tensors) if self.results > 1 else next(iter(tensors), None)

    def run(self, into: bool, *flat: Any) -> Any:
        given, out = self._rebuild(into, flat)
        if out:
            self.function(**given, out=_arrange(self.op, given, out))
            return None
        results = jax.tree.leaves(self.function(**given))
        return self._returned(results[: self.results])

    def fake(self, into: bool, *flat: Any) -> Any:
        given, out = self._rebuild(into, flat)
        _refuse_mixed_views(self.op.updates, jax.tree.leaves(given.get(self.op.updates)))
        like, made = next(x for x in flat if isinstance(x, torch.Tensor)), []

        def empty(shape: tuple[int, ...], dtype: Any) -> None:
            made.append(like.new_empty(shape, dtype=arguments.torch_dtype(dtype)))

        self.op.results(empty, **given)
        return None if out else self._returned(made)


REGISTRY: dict[str, CustomOp] = {}


def register(
    op: Op, function: Callable[..., Any], parameters: Sequence[inspect.Parameter], results: int, later: tuple[str, ...]
) -> None:
    kept = tuple(_Argument.of(x) for x in parameters if x.name not in ("out", *later))
    defaults = {x.name: x.default for x in parameters} | _CACHE_PARTS
    custom = REGISTRY[op.name] = CustomOp(op, function, kept, results, {name: defaults[name] for name in later})
    for into in [False] + [True] * any(x.name == "out" for x in parameters):
        name = op.name + ".out" * into
        _library.define(name + custom.schema(into))
        for backend in ("CPU", "CUDA"):
            _library.impl(name, functools.partial(custom.run, into), backend)
        torch.library.register_fake(f"pallas_kernels::{name}", functools.partial(custom.fake, into), lib=_library)


def call(op: Op, given: dict[str, Any]) -> Any:
    """What `torch.compile` traces in place of a launch."""
    custom, overloads = REGISTRY[op.name], getattr(torch.ops.pallas_kernels, op.name)
    if given.get("world", 1) != 1 and not any(x.name == "world" for x in custom.arguments):
        raise RuntimeError(f"{op.name} with group= is no custom op, and so cannot be traced; call it outside the trace")
    if (results := given["out"]) is not None:
        overloads.out(*custom.flatten(given))
    else:
        made = overloads.default(*custom.flatten(given))
        results = _arrange(op, given, list(made) if custom.results > 1 else [made])
    return returned(results, given.get(op.updates))
