"""Make Triton's interpreter raise where a kernel reaches outside its operands.

Left alone it reads whatever lies there, and a kernel that discards the value passes its tests.
"""

import numpy as np
import torch
from triton.runtime import interpreter

_BUILDER = interpreter.interpreter_builder
# The first and the last address of each operand of the running kernel.
_spans = []


def _span(tensor):
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.itemsize


def _require_inside(pointers, mask):
    addresses = pointers.data[np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)]
    if not addresses.size:
        return
    low, high = int(addresses.min()), int(addresses.max())
    if any(first <= low and high <= last for first, last in _spans):
        return
    for first, last in _spans:
        addresses = addresses[(addresses < first) | (addresses > last)]
    if addresses.size:
        raise IndexError(f"{addresses.size} addresses are outside the kernel's operands")


def _checked(access, pointers_at, mask_at):
    def checked(*arguments, **keywords):
        _require_inside(arguments[pointers_at], arguments[mask_at])
        return access(*arguments, **keywords)

    return checked


def _copy_arguments(executor, *arguments, _original=interpreter.GridExecutor._init_args_hst):
    values, keywords = _original(executor, *arguments)
    tensors = (value for value in (*values, *keywords.values()) if isinstance(value, torch.Tensor))
    _spans[:] = [_span(tensor) for tensor in tensors if tensor.numel()]
    return values, keywords


def check_every_access():
    interpreter.GridExecutor._init_args_hst = _copy_arguments
    _BUILDER.create_masked_load = _checked(_BUILDER.create_masked_load, 0, 1)
    _BUILDER.create_masked_store = _checked(_BUILDER.create_masked_store, 0, 2)
    _BUILDER.create_atomic_rmw = _checked(_BUILDER.create_atomic_rmw, 1, 3)
