"""Mends Triton's interpreter, so that the engines' own kernels run on a CPU."""

import functools
import pkgutil

import numpy as np

from tests.support import BF16

_ALIASES = "exp", "exp2", "log", "log2", "gather"


def mend(*modules):
    """The modules have their own names for some of Triton's functions, which the interpreter would not follow."""
    native, language = pkgutil.resolve_name("triton.runtime.interpreter"), pkgutil.resolve_name("triton.language")
    for module in map(pkgutil.resolve_name, modules):
        for name in vars(module).keys() & _ALIASES:
            setattr(module, name, lambda *args, name=name, **kwargs: getattr(language, name)(*args, **kwargs))

    # Some masks have an integer type.
    load, store = native._interpreter.load, native._interpreter.store
    native._interpreter.load = lambda pointers, mask, *rest: load(pointers, mask.astype(bool), *rest)
    native._interpreter.store = lambda pointers, values, mask: store(pointers, values, mask.astype(bool))

    # A function for the grid may change the arguments that it is shown.
    start = native.GridExecutor.__init__

    def start_with_copies(self, function, names, grid, *rest):
        start(self, function, names, (lambda given: grid(dict(given))) if callable(grid) else grid, *rest)

    native.GridExecutor.__init__ = start_with_copies

    # It would compute with the bits of a BF16 as with an integer.
    def widened(x):
        is_bf16 = getattr(getattr(x, "dtype", None), "scalar", None) == language.bfloat16
        return native.TensorHandle(x.data.view(BF16).astype(np.float32), language.float32) if is_bf16 else x

    def in_float32(self, method, first, *rest):
        result = method(self, wide := widened(first), *map(widened, rest))
        is_narrow = wide is not first and method.__name__ == "binary_op" and result.data.dtype == np.float32
        return native.TensorHandle(result.data.astype(BF16).view(np.uint16), language.bfloat16) if is_narrow else result

    for name in "binary_op", "create_dot":
        method = getattr(native.InterpreterBuilder, name)
        setattr(native.InterpreterBuilder, name, functools.partialmethod(in_float32, method))


def count_in_tensors(module):
    """For a module whose kernels call a method of a loop's counter, which the interpreter would leave an int."""
    language = pkgutil.resolve_name("triton.language")
    pkgutil.resolve_name(module).range = lambda *bounds: (language.to_tensor(i) for i in range(*bounds))
