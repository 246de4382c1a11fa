"""Makes a torch function from a JAX one, so that arguments, defaults and contract are written once."""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import jax
import torch

from pallas_kernels.bridge import custom_ops, dispatch, ranks
from pallas_kernels.op import Op

_FOR_RANKS = frozenset({"group", "rank", "world", "replicas", "split", "expected_length"})
_DIFFERENCES = """

From torch:
    Arrays are tensors, and whatever is returned updated was updated in place. Only the values of `top_k` have a
    gradient; a backward pass through any other result raises.
    out: If the function has it: tensors in the structure of the new results. Selections and candidate lists may have
        surplus rows and columns, which get -1, and either member of a `Selection` may be None.
    copy: Has no effect. A direct launch never copies, and a call through DLPack copies what it cannot share.
    group: Stands for `axis_name`: a process group, or else, with `rank` and `world`, a function that returns every
        rank's tensor joined along the first axis.
"""


def _for_torch(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(_for_torch, typing.get_args(annotation)))
    return torch.Tensor if annotation is jax.Array else annotation


def _signature(jax_function: Callable[..., Any], out: bool) -> inspect.Signature:
    parameters = dict(inspect.signature(jax_function).parameters)
    added: list[tuple[str, Any, Any]] = [("out", Any, None)] * out + [("copy", bool, False)]
    if parameters.pop("axis_name", None):
        added += [("group", Any, None), ("rank", int | None, None), ("world", int | None, None)]
    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    return inspect.Signature(
        [x.replace(annotation=_for_torch(x.annotation)) for x in parameters.values()]
        + [keyword(name, annotation=annotation, default=default) for name, annotation, default in added]
    )


def define(
    jax_function: Callable[..., Any],
    op: Op,
    *,
    results: int = 1,
    out: bool = True,
    steps: Callable[..., Any] | None = None,
    later: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """Also registers the custom op.

    Args:
        results: The most new tensors that a call returns.
        out: Whether the caller may supply them.
        steps: For an op that ranks can share; see `pallas_kernels.dispatch.across_ranks`.
        later: Optional tensors that the first release lacked, oldest first.
    """
    signature = _signature(jax_function, out)
    parameters = signature.parameters.values()
    positional = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
    defaults: dict[str, Any] = {"out": None} | {x.name: x.default for x in parameters if x.default is not x.empty}
    for_ranks = {name: defaults.pop(name) for name in _FOR_RANKS & defaults.keys()} if steps else {}

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{op.name}(): {error}") from None
        given = dict(zip(positional, args, strict=False)) | kwargs
        return given | {name: x for name, x in defaults.items() if name not in given}

    def function(*args: Any, **kwargs: Any) -> Any:
        if steps is None or _FOR_RANKS.isdisjoint(kwargs):
            return dispatch.call(op, bind, args, kwargs)
        given = for_ranks | bind(args, kwargs)
        frontend = dispatch.Frontend(given.pop("implementation"), given.pop("copy"))
        return steps(frontend, op, ranks.of(given.pop("group"), given.pop("rank"), given.pop("world")), **given)

    # `torch.compile` limits how often it compiles one code object.
    function.__code__ = function.__code__.replace(co_name=op.name, co_qualname=op.name)
    function.__name__ = function.__qualname__ = op.name
    function.__module__, function.__doc__ = "pallas_kernels.bridge", f"{inspect.getdoc(jax_function)}{_DIFFERENCES}"
    function.__signature__ = signature  # type: ignore[attr-defined]
    custom_ops.register(op, function, [x for x in parameters if x.name not in for_ranks], results, later)
    return function
