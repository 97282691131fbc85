"""Run a kernel in Triton's interpreter, with the bfloat16 arithmetic of a GPU."""

from __future__ import annotations

import dataclasses
import functools
import threading
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ntcompile.runtime.arguments import Argument

# The interpreter keeps the running program's state in globals.
_LOCK = threading.Lock()
_BUILDER = interpreter.interpreter_builder


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(source: Any, target: Any) -> Any:
    """The interpreter holds bfloat16 as integers, and truncates where a GPU rounds."""
    if target.scalar != tl.bfloat16:
        return InterpreterBuilder.cast_impl(_BUILDER, _widened(source), target)
    values = torch.from_numpy(np.array(_widened(source).data, dtype=np.float32))
    return TensorHandle(values.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _dot(left: Any, right: Any, addend: Any, *_: Any) -> Any:
    """Summed in float64, so that the result does not depend on NumPy's order of additions."""
    product = np.matmul(*(_widened(factor).data.astype(np.float64) for factor in (left, right)))
    return TensorHandle((product + addend.data).astype(addend.data.dtype), addend.dtype.scalar)


def _patch_tensor(tensor: Any, scope: Any, _original: Any = interpreter._patch_lang_tensor) -> None:
    """Triton 3.6 takes a loop bound from its array in a way that NumPy 2.4 rejects."""
    _original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _value(argument: Argument) -> Any:
    if isinstance(argument.value, torch.Tensor) and argument.value.dtype == torch.bool:
        return argument.value.view(torch.uint8)
    if argument.type == "i64":  # Left alone, an integer gets the narrowest type that holds it.
        return tl.tensor(TensorHandle(np.array([argument.value], np.int64), tl.int64), tl.int64)
    if argument.type == "fp32":
        values = np.array([argument.value], np.float32)
        return tl.tensor(TensorHandle(values, tl.float32), tl.float32)
    return argument.value


_interpreted = functools.cache(interpreter.InterpretedFunction)


def interpret(function: Any, programs: int, arguments: list[Argument]) -> None:
    options = dataclasses.replace(_BUILDER.options, sanitize_overflow=False, debug=True)
    with (
        _LOCK,
        mock.patch.multiple(_BUILDER, cast_impl=_cast, create_dot=_dot, options=options),
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor),
        np.errstate(all="ignore"),
    ):
        _interpreted(function)[(programs,)](*map(_value, arguments))
