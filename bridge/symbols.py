"""Integers that note what is computed from them, so that a plan made for one size can serve others.

Arithmetic on a `Symbol` gives another, and adds a line to its `Trace`. A comparison gives a plain bool, and adds the
condition that it come out the same. Any other use, such as `range` or `hash`, adds the condition that the value itself
be the same. So for all inputs that meet the conditions the traced code would have taken the same path, and the lines
give its results.

Formatting is the one exception: sizes are put into text only for error messages.
"""

import operator
from collections.abc import Callable
from typing import Any

_ARITHMETIC = dict(add="+", sub="-", mul="*", floordiv="//", mod="%", lshift="<<", rshift=">>", and_="&", or_="|")
_COMPARISONS = dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")
_PINNING = "index", "int", "float", "hash", "abs", "truediv", "rtruediv", "pow", "rpow", "xor", "rxor", "invert"


class Trace:
    def __init__(self) -> None:
        self._inputs: list[str] = []
        self._lines: dict[str, None] = {}
        self._names: dict[str, str] = {}

    def variable(self, value: int) -> Any:
        self._inputs.append(f"input{len(self._inputs)}")
        return Symbol(self, self._inputs[-1], value)

    def assign(self, expression: str, value: int) -> "Symbol":
        name = self._names.setdefault(expression, f"value{len(self._names)}")
        self._lines[f"{name} = {expression}"] = None
        return Symbol(self, name, value)

    def require(self, condition: str, holds: bool = True) -> bool:
        self._lines[f"if {'not ' * holds}({condition}): return None"] = None
        return holds

    def function(self, results: tuple[Any, ...]) -> Callable[..., Any]:
        """From the variables to `results`, which are nested tuples of integers; or to None, if a condition fails."""
        lines = *self._lines, f"return {_source(results)}"
        exec("\n    ".join([f"def traced({', '.join(self._inputs)}):", *lines]), defined := dict[str, Any]())
        return defined["traced"]


def _source(x: Any) -> str:
    if type(x) is tuple:
        return f"({''.join(f'{_source(member)}, ' for member in x)})"
    return x.name if type(x) is Symbol else f"({operator.index(x)})"


class Symbol:
    """It passes for an int in Python. It is none, so that C code cannot take its value without calling `__index__`."""

    __class__ = int  # type: ignore[assignment]

    def __init__(self, trace: Trace, name: str, value: int) -> None:
        self.trace, self.name, self.value = trace, name, value

    def pinned(self) -> int:
        self.trace.require(f"{self.name} == {self.value}")
        return self.value

    def bit_length(self) -> int:
        self.trace.require(f"{self.name}.bit_length() == {self.value.bit_length()}")
        return self.value.bit_length()

    def __bool__(self) -> bool:
        return self.trace.require(self.name, bool(self.value))

    def __neg__(self) -> "Symbol":
        return self.trace.assign(f"-{self.name}", -self.value)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __format__(self, form: str) -> str:
        return format(self.value, form)

    def __repr__(self) -> str:
        return repr(self.value)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(int, name):
            raise AttributeError(name)
        return getattr(self.pinned(), name)


def _binary(name: str, sign: str, is_reflected: bool) -> Callable[[Symbol, Any], Any]:
    function = getattr(operator, name)

    def method(self: Symbol, other: Any) -> Any:
        def in_order(mine: Any, its: Any) -> tuple[Any, Any]:
            return (its, mine) if is_reflected else (mine, its)

        if type(other) not in (int, bool) and not (type(other) is Symbol and other.trace is self.trace):
            return NotImplemented if other is None or type(other) is str else function(*in_order(self.pinned(), other))
        value = function(*in_order(self.value, getattr(other, "value", other)))
        expression = f" {sign} ".join(in_order(self.name, _source(other)))
        return self.trace.require(expression, value) if name in _COMPARISONS else self.trace.assign(expression, value)

    return method


def _pinning(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.pinned(), name)(*(x.pinned() if type(x) is Symbol else x for x in others))


for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Symbol, f"__{_name.rstrip('_')}__", _binary(_name, _sign, is_reflected=False))
for _name, _sign in _ARITHMETIC.items():
    setattr(Symbol, f"__r{_name.rstrip('_')}__", _binary(_name, _sign, is_reflected=True))
for _name in _PINNING:
    setattr(Symbol, f"__{_name}__", _pinning(f"__{_name}__"))
