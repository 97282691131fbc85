"""A call's launches, worked out once for its shapes and then replayed on new pointers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ntcompile._compat.torch import allocator
from ntcompile._compat.triton import launcher
from ntcompile.runtime.arguments import ALIGNMENT, Argument, bind
from ntcompile.runtime.compiler import compile_for
from ntcompile.runtime.device import DeviceInfo
from ntcompile.runtime.kernel import Launch, Steps, TorchCall

# A function from a call's tensors to its outputs.
Run = Callable[[list[Tensor]], list[Tensor]]


def meta_tensor(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int
) -> Tensor:
    extent = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides))
    storage = torch.empty(offset + extent, dtype=dtype, device="meta")
    return storage.as_strided(shape, strides, offset)


def placeholder(tensor: Tensor) -> Tensor:
    """A meta tensor with the layout of `tensor`, and its misalignment as the storage offset."""
    offset = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    return meta_tensor(tensor.shape, tensor.stride(), tensor.dtype, offset)


def _start(tensor: Tensor) -> int:
    """In bytes, since a view may have another dtype than its buffer."""
    return int(tensor.storage_offset()) * tensor.itemsize


class Plan:
    """The steps of one candidate. Its buffers are the inputs, then the outputs, then scratch.

    `rank` is its place among the call's plans.
    """

    def __init__(
        self,
        gpu: DeviceInfo,
        inputs: list[Tensor],
        outputs: list[Tensor],
        steps: Steps,
        rank: int = 0,
    ) -> None:
        self.gpu, self.steps, self.rank = gpu, steps, rank
        self.buffers = inputs + outputs
        self.first_output, self.first_scratch = len(inputs), len(self.buffers)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def reason(self) -> str | None:
        """Why a library does the main work, if one does."""
        reasons = (step.reason for step in self.steps if isinstance(step, TorchCall))
        return next(filter(None, reasons), None)

    def locate(self, view: Tensor) -> tuple[int, int]:
        """The buffer that `view` lies in, and how many bytes past that buffer's start."""
        storage = view.untyped_storage()
        for index, buffer in enumerate(self.buffers):
            if buffer.untyped_storage() is storage:
                return index, _start(view) - _start(buffer)
        self.buffers.append(view.new_empty(0).set_(storage))
        return self.locate(view)

    def compile(self) -> list[Any]:
        """Triton's compiled kernel for each launch, or `OutOfResources`. This needs no GPU."""
        binaries = []
        for launch in self.launches:
            variant = launch.variant()
            binaries.append(compile_for(self.gpu, variant, launch.config, bind(launch, variant)[0]))
        return binaries

    def load(self, device: torch.device) -> Run:
        """`device` must be current. Triton checks registers and threads as it loads a kernel."""
        actions = [self._action(step, device) for step in self.steps]
        layouts = [(tuple(b.shape), b.stride(), b.dtype) for b in self.buffers[self.first_output :]]
        outputs = slice(self.first_output, self.first_scratch)
        empty = allocator(device)

        def run(inputs: list[Tensor]) -> list[Tensor]:
            buffers = inputs + [empty(*layout) for layout in layouts]
            for action in actions:
                action(buffers)
            return buffers[outputs]

        return run

    def _view(self, view: Tensor) -> Callable[[list[Tensor]], Tensor]:
        index, offset = self.locate(view)
        if view is self.buffers[index]:
            return operator.itemgetter(index)
        layout, skip = (view.shape, view.stride()), offset // view.itemsize
        return lambda real: real[index].as_strided(*layout, real[index].storage_offset() + skip)

    def _action(
        self, step: Launch | TorchCall, device: torch.device
    ) -> Callable[[list[Tensor]], Any]:
        if isinstance(step, TorchCall):
            views = [self._view(tensor) for tensor in step.tensors]
            return lambda buffers: step.function(*(view(buffers).detach() for view in views))
        variant = step.variant()
        named, programs = bind(step, variant)
        arguments = list(named.values())
        pointers = [
            (slot, *self.locate(argument.value))
            for slot, argument in enumerate(arguments)
            if isinstance(argument.value, Tensor)
        ]
        if programs == 0:
            return lambda buffers: None
        if self.gpu.interpreted:
            return _interpreted_action(variant.function, programs, arguments, pointers)

        launch = launcher(compile_for(self.gpu, variant, step.config, named), device.index)
        template = [argument.value for argument in arguments]

        def action(buffers: list[Tensor]) -> None:
            values = template.copy()
            for slot, index, offset in pointers:
                values[slot] = buffers[index].data_ptr() + offset
            launch(programs, values)

        return action


def _interpreted_action(
    function: Any, programs: int, arguments: list[Argument], pointers: list[tuple[int, int, int]]
) -> Callable[[list[Tensor]], None]:
    # It imports NumPy, which GPUs do without.
    from ntcompile._compat.triton_interpreter import interpret

    def action(buffers: list[Tensor]) -> None:
        values = arguments.copy()
        for slot, index, offset in pointers:
            buffer, like = buffers[index], values[slot].value
            start = (_start(buffer) + offset) // like.itemsize
            view = buffer.new_empty(0, dtype=like.dtype)
            view.set_(buffer.untyped_storage(), start, like.shape, like.stride())
            values[slot] = values[slot]._replace(value=view)
        interpret(function, programs, [(argument.value, argument.type) for argument in values])

    return action
