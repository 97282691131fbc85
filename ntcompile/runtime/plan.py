"""A call's launches, worked out once for its shapes and then replayed on new pointers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ntcompile.ops import Op
from ntcompile.runtime.arguments import ALIGNMENT, Argument, bind
from ntcompile.runtime.compiler import compile_for, launcher
from ntcompile.runtime.device import DeviceInfo
from ntcompile.runtime.kernel import Clear, Launch, Steps

# Given the card, a call and its outputs, all as meta tensors, the steps that fill the outputs.
Lowering = Callable[[DeviceInfo, Any, list[Tensor]], Steps]


def _placeholder(tensor: Tensor) -> Tensor:
    """A meta tensor with the layout of `tensor`, and its misalignment as the storage offset."""
    offset = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    extent = 1 + sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride()))
    storage = torch.empty(offset + extent, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


class Plan:
    """The steps of one call. Its buffers are the inputs, then the outputs, then scratch."""

    def __init__(self, lowering: Lowering, gpu: DeviceInfo, call: Op[Tensor]) -> None:
        self.gpu = gpu
        self.buffers: list[Tensor] = []
        layout = call.map(lambda tensor: self._add(_placeholder(tensor)))
        self.first_output = len(self.buffers)
        outputs = [self._add(output) for output in layout.allocate()]
        self.first_scratch = len(self.buffers)
        self.steps = lowering(gpu, layout, outputs) if any(map(Tensor.numel, outputs)) else []

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def _add(self, buffer: Tensor) -> Tensor:
        self.buffers.append(buffer)
        return buffer

    def locate(self, view: Tensor) -> tuple[int, int]:
        """The buffer that `view` lies in, and how many elements past that buffer's start."""
        storage = view.untyped_storage()
        for index, buffer in enumerate(self.buffers):
            if buffer.untyped_storage() is storage:
                return index, int(view.storage_offset() - buffer.storage_offset())
        self._add(view.new_empty(0).set_(storage))
        return self.locate(view)

    def compile(self) -> list[Any]:
        """Triton's compiled kernel for each launch. This needs no GPU."""
        binaries = []
        for launch in self.launches:
            variant = launch.variant()
            arguments, _ = bind(launch, variant)
            binaries.append(compile_for(self.gpu.capability, variant, launch.config, arguments))
        return binaries

    def load(self, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
        """A function from the call's tensors to its outputs. `device` must be current."""
        actions = [self._action(step, device) for step in self.steps]
        layouts = [(tuple(b.shape), b.stride(), b.dtype) for b in self.buffers[self.first_output :]]
        outputs = slice(self.first_output, self.first_scratch)
        empty = _allocator(device)

        def run(inputs: list[Tensor]) -> list[Tensor]:
            buffers = inputs + [empty(*layout) for layout in layouts]
            for action in actions:
                action(buffers)
            return buffers[outputs]

        return run

    def _action(self, step: Launch | Clear, device: torch.device) -> Callable[[list[Tensor]], Any]:
        if isinstance(step, Clear):
            index, _ = self.locate(step.tensor)
            return lambda buffers: buffers[index].zero_()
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

        binary = compile_for(self.gpu.capability, variant, step.config, named)
        launch = launcher(binary, device.index)
        template = [argument.value for argument in arguments]
        addresses = [(slot, i, offset * template[slot].itemsize) for slot, i, offset in pointers]

        def action(buffers: list[Tensor]) -> None:
            values = template.copy()
            for slot, index, offset in addresses:
                values[slot] = buffers[index].data_ptr() + offset
            launch(programs, values)

        return action


def _allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], Any], Tensor]:
    if device.type == "cuda":  # Inductor's own allocation call, which skips the dispatcher.
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, stride, dtype: torch.empty_strided(
        shape, stride, dtype=dtype, device=device
    )


def _interpreted_action(
    function: Any, programs: int, arguments: list[Argument], pointers: list[tuple[int, int, int]]
) -> Callable[[list[Tensor]], None]:
    from ntcompile.runtime.interpreter import interpret  # It imports NumPy, which GPUs do without.

    def action(buffers: list[Tensor]) -> None:
        values = arguments.copy()
        for slot, index, offset in pointers:
            buffer = buffers[index].detach()
            start = buffer.as_strided((0,), (1,), buffer.storage_offset() + offset)
            view = start.as_strided(values[slot].value.shape, values[slot].value.stride())
            values[slot] = values[slot]._replace(value=view)
        interpret(function, programs, values)

    return action
