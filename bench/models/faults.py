"""Planted faults, which show that comparing outputs would catch a wrong kernel. Each goes round one of our ops."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

type Op = Callable[..., Any]


def _forget_the_gates_bias(decode: Op, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(decode).bind(*args, **kwargs).arguments
    weights = given.pop("weights")
    return decode(weights=dataclasses.replace(weights, dt_bias=0 * weights.dt_bias), **given)


def _skip_the_commit(kda_commit: Op, *_: Any, **__: Any) -> None:
    pass


def _choose_the_worst_blocks(select_blocks: Op, q: Any, *args: Any, **kwargs: Any) -> Any:
    return select_blocks(-q, *args, **kwargs)


BY_OP: dict[str, Op] = dict(
    kda_decode=_forget_the_gates_bias,
    gdn_decode=_forget_the_gates_bias,
    kda_commit=_skip_the_commit,
    select_blocks=_choose_the_worst_blocks,
)
