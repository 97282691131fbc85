"""The arguments of a generated Triton function, and what the compiler may assume of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntcompile._compat.ninetoothed import pointer_parameter, size_parameter, stride_parameter
from ntcompile.runtime.kernel import Launch, Variant

ALIGNMENT = 16
_INT32_LIMIT = 2**31

TRITON_DTYPES = {
    torch.bool: "u8",
    torch.uint8: "u8",
    # Its bits, since Triton refuses the type on a GPU that has no instructions for it.
    torch.float8_e4m3fn: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
}


class Argument(NamedTuple):
    value: Any
    # A Triton type, or "constexpr" to compile the value in.
    type: str
    multiple_of: int = 1


def is_aligned(tensor: Tensor) -> bool:
    return tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous, and starts and ends where TMA can reach it."""
    lengths = (*tensor.stride()[:-1], tensor.shape[-1])
    aligned = all(length * tensor.itemsize % ALIGNMENT == 0 for length in lengths)
    return aligned and is_aligned(tensor) and tensor.stride(-1) == 1


def _integer(value: int, type: str, multiple: int) -> Argument:
    if value in (0, 1):
        return Argument(value, "constexpr")
    return Argument(value, type, multiple if value % multiple == 0 else 1)


def _size(size: int, stride: int) -> Argument:
    if size == 1:
        return Argument(1, "constexpr")
    # Eight contiguous half-precision values are a whole vector load.
    multiples = (16, 8, 1) if stride == 1 else (16, 1)
    return Argument(size, "i32", next(multiple for multiple in multiples if size % multiple == 0))


def _tensor_arguments(name: str, tensor: Tensor) -> dict[str, Argument]:
    if tensor.dtype not in TRITON_DTYPES:
        raise TypeError(f"ntcompile's kernels do not take {tensor.dtype}, which {name} is")
    if max(tensor.shape) >= _INT32_LIMIT:
        raise ValueError(f"ntcompile's kernels take no dimension of 2^31 or more, as {name} has")
    pointer = Argument(
        tensor, f"*{TRITON_DTYPES[tensor.dtype]}", ALIGNMENT if is_aligned(tensor) else 1
    )
    arguments = {pointer_parameter(name): pointer}
    # Indices are int32, so wide strides are what makes the offsets wide.
    extent = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride()))
    stride_type = "i32" if extent < _INT32_LIMIT else "i64"
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())):
        arguments[size_parameter(name, dim)] = _size(size, stride)
        arguments[stride_parameter(name, dim)] = _integer(
            stride if size > 1 else 0, stride_type, ALIGNMENT // tensor.itemsize
        )
    return arguments


def bind(launch: Launch, variant: Variant) -> tuple[dict[str, Argument], int]:
    """The function's arguments in its own order, and the number of programs."""
    available: dict[str, Argument] = {}
    for name, value in launch.operands.items():
        if isinstance(value, Tensor):
            available |= _tensor_arguments(name, value)
        else:
            available[name] = Argument(value, "fp32" if isinstance(value, float) else "i32")
    arguments = {name: available[name] for name in variant.parameters}
    programs = eval(variant.grid, {name: argument.value for name, argument in arguments.items()})
    return arguments, programs
