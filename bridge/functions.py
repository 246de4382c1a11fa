"""Completes a torch function from the JAX function of its name, so that the contract is written once."""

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
"""If a function has `group`, these are no part of its custom op."""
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


def mirrors[F: Callable[..., object]](
    jax_function: Callable[..., object], op: Op[Any], *, results: int = 1, later: tuple[str, ...] = ()
) -> Callable[[F], F]:
    """A decorator, which gives a torch function the JAX one's docstring, and registers it as a custom op.

    Args:
        results: The most new tensors that a call returns.
        later: Optional tensors, strings and integers that the first release lacked, oldest first.
    """

    def complete(function: F) -> F:
        function.__module__, function.__doc__ = "pallas_kernels.bridge", f"{inspect.getdoc(jax_function)}{_DIFFERENCES}"
        parameters = inspect.signature(function).parameters
        left_out = _FOR_RANKS if "group" in parameters else ()
        custom_ops.register(op, function, [x for x in parameters.values() if x.name not in left_out], results, later)
        return function

    return complete


def _for_torch(annotation: object) -> object:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(_for_torch, typing.get_args(annotation)))
    return torch.Tensor if annotation is jax.Array else annotation


def signature_for_torch(jax_function: Callable[..., object], out: bool) -> inspect.Signature:
    parameters = dict(inspect.signature(jax_function).parameters)
    added: list[tuple[str, object, object]] = [("out", Any, None)] * out
    added.append(("copy", bool, False))
    if parameters.pop("axis_name", None):
        added += [("group", Any, None), ("rank", int | None, None), ("world", int | None, None)]
    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    return inspect.Signature(
        [x.replace(annotation=_for_torch(x.annotation)) for x in parameters.values()]
        + [keyword(name, annotation=annotation, default=default) for name, annotation, default in added]
    )


def define(
    jax_function: Callable[..., object],
    op: Op[Any],
    *,
    results: int = 1,
    out: bool = True,
    steps: Callable[..., object] | None = None,
    later: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """Makes the whole torch function, for an op whose arguments are those of its JAX function.

    That saves writing it, but a type checker cannot see its signature.

    Args:
        out: Whether the caller may supply the results.
        steps: For an op that ranks can share; see `pallas_kernels.dispatch.across_ranks`.
    """
    signature = signature_for_torch(jax_function, out)
    parameters = signature.parameters
    positional = [x.name for x in parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    defaults = {"out": None} | {x.name: x.default for x in parameters.values() if x.default is not x.empty}
    names = {"out", *parameters}

    def function(*args: object, **kwargs: object) -> object:
        passed = dict(zip(positional, args, strict=False)) | kwargs
        given: dict[str, Any] = passed | {name: x for name, x in defaults.items() if name not in passed}
        if given.keys() != names or len(passed) != len(args) + len(kwargs) or (not out and "out" in passed):
            signature.bind(*args, **kwargs)  # It raises, and says what is wrong.
        if steps is None:
            return dispatch.call(op, given)
        frontend = dispatch.Frontend(given.pop("implementation"), given.pop("copy"))
        return steps(frontend, op, ranks.of(given.pop("group"), given.pop("rank"), given.pop("world")), **given)

    # `torch.compile` limits how often it compiles one code object.
    function.__code__ = function.__code__.replace(co_name=op.name, co_qualname=op.name)
    function.__name__ = function.__qualname__ = op.name
    function.__signature__ = signature  # type: ignore[attr-defined]
    return mirrors(jax_function, op, results=results, later=later)(function)
