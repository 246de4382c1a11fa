"""Launches an op's kernels on torch's current stream, over the tensors' own memory."""

import dataclasses
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jax.typing import DTypeLike

from pallas_kernels.bridge import arguments, loading, overlap, runtime
from pallas_kernels.gpu import driver
from pallas_kernels.gpu.buffer import Buffer, bucket
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.interpreter import interpret
from pallas_kernels.gpu.kernel import Kernel
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.gpu.machine import Region

_SCRATCH_ALIGNMENT = 256
_MOST_PLACEMENTS = 256


@dataclasses.dataclass(frozen=True)
class Step:
    kernel: Kernel
    grid: int
    sizes: list[int]
    inputs: list[Buffer]
    outputs: list[Buffer]


class Recorder(Launcher):
    """Notes an op's launches. A buffer's handle is its place among the call's tensors, then the new buffers."""

    passes_sizes = True

    def __init__(self, device: Device, tensors: int, is_coarse: bool = False, interpreted: bool = False) -> None:
        super().__init__(device, interpreted)
        self.tensors, self.overlaps, self.is_coarse = tensors, device.capability >= (9, 0), is_coarse
        self.allocated: list[Buffer] = []
        self.steps: list[Step] = []
        self.reserved = 0

    def reserve(self, scratch_bytes: int) -> None:
        self.reserved = scratch_bytes

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        self.allocated.append(Buffer.dense(shape, dtype, self.tensors + len(self.allocated)))
        return self.allocated[-1]

    def enqueue(self, kernel: Kernel, grid: int, sizes: list[int], inputs: list[Buffer], outputs: list[Buffer]) -> None:
        self.steps.append(Step(kernel, grid, sizes, inputs, outputs))


@dataclasses.dataclass(slots=True)
class Sizes:
    """All that may differ between the calls that one plan serves."""

    launches: tuple[tuple[int, tuple[int, ...]], ...]
    """Each one's grid, and the sizes that it is passed."""
    results: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
    """The shape and strides of each new tensor."""
    offsets: tuple[int, ...]
    """Of the other new buffers, which are parts of one tensor that is freed on return."""
    spans: tuple[int, ...]
    """By handle."""
    scratch_bytes: int
    reserved_bytes: dataclasses.InitVar[int]
    packed: list[tuple[int, bytes]] = dataclasses.field(init=False)
    """`launches`, as the driver takes them."""

    def __post_init__(self, reserved_bytes: int) -> None:
        if needed := self.scratch_bytes:  # Torch keeps each size that it is asked for, so we ask for few.
            self.scratch_bytes = max(needed, reserved_bytes) if reserved_bytes else bucket(needed)
        self.packed = [(grid, struct.pack(f"{len(passed)}Q", *passed)) for grid, passed in self.launches]


@dataclasses.dataclass(frozen=True)
class Recording:
    call: arguments.Call
    recorder: Recorder
    out: object

    @property
    def results(self) -> list[Buffer]:
        """Those that the caller did not supply. They were allocated first."""
        return [x for x in self.recorder.allocated if x in jax.tree.leaves(self.out)]

    @property
    def sizes(self) -> tuple[Any, ...]:
        """The arguments of `Sizes`."""
        recorder, results = self.recorder, self.results
        parts = [
            -(-max(x.span, 1) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for x in recorder.allocated[len(results) :]
        ]
        *offsets, total = itertools.accumulate(parts, initial=0)
        launches = tuple((step.grid, tuple(step.sizes)) for step in recorder.steps)
        spans = tuple(x.span for x in self.call.buffers + recorder.allocated)
        shapes = tuple((x.shape, x.strides) for x in results)
        return launches, shapes, tuple(offsets), spans, total, recorder.reserved


def _assembler(results: object) -> Callable[[list[torch.Tensor]], object]:
    """Gives a call's tensors the structure of its results."""
    if isinstance(results, Buffer):
        return operator.itemgetter(results.handle)
    if results is None:
        return lambda _: None
    if isinstance(results, tuple):
        first, second = map(_assembler, results)
        return lambda tensors: (first(tensors), second(tensors))
    kind, members = type(results), list(map(_assembler, vars(results).values()))
    return lambda tensors: kind(*[member(tensors) for member in members])


class Plan:
    """The allocations and launches of an op, for one kind of call. It holds no tensor."""

    def __init__(self, recording: Recording) -> None:
        call, self.steps, self.interpreted = recording.call, recording.recorder.steps, recording.recorder.interpreted
        self.device, self.index, self.names, self.written = call.device, call.device.index, call.names, call.written
        self.assemble = _assembler(recording.out)
        self.dtypes = [arguments.torch_dtype(x.dtype) for x in recording.results]
        self._given_results = [x.handle for x in jax.tree.leaves(call.arguments["out"])]
        self._apart: set[tuple[int, ...]] = set()

    @property
    def kernels(self) -> list[tuple[Kernel, int]]:
        return [] if self.interpreted else [(step.kernel, self.index) for step in self.steps]

    @functools.cached_property
    def _launches(self) -> list[tuple[Any, Callable[..., bytes], Callable[[list[int]], Any]]]:
        """For each kernel: its entry, and how to pack its addresses and grid, and to pick the former."""
        loading.load(self.kernels)
        launches = []
        for step, key in zip(self.steps, self.kernels, strict=True):
            handles = [x.handle for x in step.inputs + step.outputs]
            pick = operator.itemgetter(*handles) if len(handles) > 1 else lambda addresses, i=handles[0]: [addresses[i]]
            launches.append((loading.entries[key], struct.Struct(f"{len(handles) + 1}Q").pack, pick))
        return launches  # type: ignore[return-value]

    def prepare_writes(
        self, sizes: Sizes, values: tuple[int, ...], tensors: list[torch.Tensor], addresses: list[int]
    ) -> None:
        """`values` determine `sizes`. Servers use the same memory again and again, so a placement is examined once."""
        if (placement := (*addresses, *values)) not in self._apart:
            overlap.check(self.names, tensors, addresses, sizes.spans, self.written)
            if len(self._apart) >= _MOST_PLACEMENTS:
                self._apart.clear()
            self._apart.add(placement)
        runtime.note_written([tensors[i] for i in self.written])

    def pretend(self, sizes: Sizes, tensors: list[torch.Tensor]) -> object:
        """The results, as zeros."""
        with torch.inference_mode():  # In which any tensor may be written.
            for i in self._given_results:
                tensors[i].zero_()
        new = zip(sizes.results, self.dtypes, strict=True)
        return self.assemble(
            tensors + [torch.zeros(shape, dtype=dtype, device=self.device) for (shape, _), dtype in new]
        )

    def _allocate(
        self, empty: Callable[..., torch.Tensor], sizes: Sizes, tensors: list[torch.Tensor], addresses: list[int]
    ) -> torch.Tensor | None:
        """Returns the scratch, for the caller to hold until it has launched."""
        scratch = empty((sizes.scratch_bytes,), (1,), torch.uint8) if sizes.scratch_bytes else None
        for (shape, strides), dtype in zip(sizes.results, self.dtypes):  # noqa: B905 - a keyword would double its cost
            tensors.append(tensor := empty(shape, strides, dtype))
            addresses.append(tensor.data_ptr())
        if scratch is not None:
            addresses += map(scratch.data_ptr().__add__, sizes.offsets)
        return scratch

    def __call__(self, sizes: Sizes, tensors: list[torch.Tensor], addresses: list[int]) -> object:
        if self.interpreted:
            _scratch = self._allocate(
                lambda shape, _, dtype: torch.empty(shape, dtype=dtype), sizes, tensors, addresses
            )
            self._interpret(sizes, addresses)
            return self.assemble(tensors)
        if runtime.current_device() != (index := self.index):
            with runtime.on_device(index):
                return self(sizes, tensors, addresses)
        runtime.bind_context(index)
        launches, stream = self._launches, runtime.current_stream(index)
        _scratch = self._allocate(runtime.empty_on_current_device, sizes, tensors, addresses)
        for (entry, pack, pick), (grid, passed) in zip(launches, sizes.packed):  # noqa: B905
            if status := entry(stream, passed + pack(*pick(addresses), grid)):
                raise RuntimeError(f"a kernel could not be launched: {driver.explain(status)}")
        return self.assemble(tensors)

    def _interpret(self, sizes: Sizes, addresses: list[int]) -> None:
        for step, (grid, passed) in zip(self.steps, sizes.launches, strict=True):
            buffers = step.inputs + step.outputs
            regions = [Region(addresses[x.handle], sizes.spans[x.handle], x in step.outputs) for x in buffers]
            interpret(step.kernel, grid, passed, regions)
