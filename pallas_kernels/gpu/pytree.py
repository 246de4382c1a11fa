"""Frozen dataclasses that JAX can look into, for public records and for a kernel's operands."""

import dataclasses
import typing
from typing import Any

import jax


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A member that is no leaf, and so is fixed at compile time."""
    return dataclasses.field(default=default, metadata={"static": True})


@typing.dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
