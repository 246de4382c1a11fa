"""Finds the plan for a call, in a few microseconds even if its sizes are new.

Calls with one outline (`arguments.outline`) form a `Site`. Its variables are the int arguments, and every size, stride
or misalignment that has been seen to change. A plan is recorded with `Symbol`s for them, which yields a small function:
it says whether other values would give the same launches, and if so with which sizes.
"""

import collections
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from pallas_kernels.bridge import arguments, runtime
from pallas_kernels.bridge.arguments import Layout
from pallas_kernels.bridge.direct import Plan, Recording, Sizes
from pallas_kernels.bridge.symbols import Trace

MOST_SITES, MOST_PLANS = 1024, 256
"""The oldest site makes way for a new one, and at a site the plan that has been idle longest."""
_GROWING = "table.pages", "table.slots"
"""Their widths are variables from the first call on."""

type Place = tuple[int, int]
"""A tensor's number, and an index into its layout."""
type Values = tuple[int, ...]
"""Of a site's variables."""
type Found = tuple[Plan, Sizes]
type Record = Callable[[Sequence[Layout], Callable[[int], int]], Recording]
"""Checks and records the call, with the given layouts and with each int passed through the given function."""

sites: collections.OrderedDict[Hashable, "Site"] = collections.OrderedDict()
_adding = threading.Lock()


class _Choice:
    """A plan, and what it asks of a call."""

    def __init__(self, plan: Plan, matches: Callable[..., bool], measure: Callable[..., Any]) -> None:
        self.plan, self.matches, self.measure = plan, matches, measure
        self.latest: tuple[Any, Any] = None, None


def _expression(place: Place, layout: Layout) -> str:
    (i, j), axes = place, len(layout) // 2
    if j == 2 * axes:
        return f"addresses[{i}] & 15"
    return f"tensors[{i}].shape[{j}]" if j < axes else f"tensors[{i}].stride({j - axes})"


class Site:
    def __init__(self, layouts: list[Layout], varying: set[Place]) -> None:
        self.layouts, self.varying = layouts, sorted(varying)
        self.choices: tuple[_Choice, ...] = ()
        expressions = "".join(f"{_expression(place, layouts[place[0]])}, " for place in self.varying)
        self.read = eval(f"lambda numbers, tensors, addresses: (*numbers, {expressions})")
        # All addresses as one integer, which is quicker than a loop.
        fixed = [i for i, layout in enumerate(layouts) if (i, len(layout) - 1) not in varying]
        self._pack = struct.Struct(f">{len(layouts)}Q").pack
        self._mask = sum(15 << 64 * (len(layouts) - 1 - i) for i in fixed)
        self._misalignments = self._mask & int.from_bytes(self._pack(*(layout[-1] for layout in layouts)))

    def find(self, values: Values, tensors: list[torch.Tensor], addresses: list[int]) -> Found | None:
        """`values` are from `read`. Runs on every call."""
        if int.from_bytes(self._pack(*addresses)) & self._mask != self._misalignments:
            return None
        for choice in (choices := self.choices):
            if not choice.matches(*tensors):
                continue
            known, found = choice.latest
            if known != values:
                if (sizes := choice.measure(*values)) is None:
                    continue
                choice.latest = values, (found := (choice.plan, Sizes(*sizes)))
            if choice is not choices[0]:
                self.choices = choice, *(other for other in choices if other is not choice)
            return found
        return None

    def _with(self, layouts: list[Layout], replace: Callable[[int], Any]) -> list[Any]:
        changed = [list(layout) for layout in layouts]
        for i, j in self.varying:
            changed[i][j] = replace(layouts[i][j])
        return changed

    def add(self, plan: Plan, record: Record, tensors: list[torch.Tensor], numbers: list[int]) -> tuple[Found, Values]:
        """Returns what `find` and `read` would."""
        layouts, trace = list(map(arguments.layout, tensors)), Trace()
        variables = iter([trace.variable(x) for x in numbers])
        recording = record(self._with(layouts, trace.variable), lambda _: next(variables))
        # The comparison also pins each symbol that has become part of a kernel.
        if [step.kernel for step in recording.recorder.steps] != [step.kernel for step in plan.steps]:
            raise RuntimeError("an op must launch the same kernels whenever it is given the same call")
        measure = trace.function(recording.sizes)
        free = list(zip(tensors, self._with(layouts, lambda _: None), strict=True))
        shapes, strides = [x[: t.ndim] for t, x in free], [x[t.ndim : -1] for t, x in free]
        choice = _Choice(plan, runtime.matcher(tensors, shapes, strides), measure)
        self.choices = choice, *self.choices[: MOST_PLANS - 1]
        values = *numbers, *(layouts[i][j] for i, j in self.varying)
        return (plan, Sizes(*measure(*values))), values


def site_for(key: Hashable, call: arguments.Call) -> Site:
    """The outline's site, made anew if the call differs from it in something that was not yet a variable."""
    layouts = list(map(arguments.layout, call.tensors))
    with _adding:
        if (site := sites.get(key)) is None:
            growing = [(i, x.ndim) for i, x in enumerate(call.tensors) if call.names[i] in _GROWING]
            varying = {(i, j) for i, axes in growing for j in (axes - 1, axes)}  # The width, and the first stride.
        else:
            pairs = enumerate(zip(layouts, site.layouts, strict=True))
            varying = {*site.varying} | {(i, j) for i, (new, old) in pairs for j, x in enumerate(new) if x != old[j]}
        if site is None or len(varying) > len(site.varying):
            sites[key] = site = Site(layouts, varying)
        if len(sites) > MOST_SITES:
            sites.popitem(last=False)
    return site
