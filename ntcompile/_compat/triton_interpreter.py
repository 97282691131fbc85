"""Run kernels in Triton's interpreter, with the bfloat16 arithmetic of a GPU.

The interpreter has one builder, and itself patches `triton.language` while a kernel runs, so two
threads cannot use it at once. Our changes last as long as its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

from ntcompile._compat.overrides import patched
from ntcompile.repairs import triton_bugs

_LOCK = threading.RLock()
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


def _bfloat16(value: float) -> Any:
    return _cast(_BUILDER.get_fp32(value), tl.bfloat16)


def _dot(left: Any, right: Any, addend: Any, *_: Any) -> Any:
    """Summed in float64, so that the result does not depend on NumPy's order of additions."""
    product = np.matmul(*(_widened(factor).data.astype(np.float64) for factor in (left, right)))
    return TensorHandle((product + addend.data).astype(addend.data.dtype), addend.dtype.scalar)


def _value(value: Any, type: str) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in (torch.bool, torch.float8_e4m3fn):
        return value.view(torch.uint8)
    if type == "i64":  # Left alone, an integer gets the narrowest type that holds it.
        return tl.tensor(TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)
    if type == "fp32":
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return value


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    precisions = *_BUILDER.options.allowed_dot_input_precisions, "bf16x6"
    options = dataclasses.replace(
        _BUILDER.options,
        sanitize_overflow=False,
        debug=True,
        allowed_dot_input_precisions=precisions,
    )
    with (
        _LOCK,
        patched(_BUILDER, cast_impl=_cast, create_dot=_dot, options=options),
        patched(_BUILDER, create_fsub=_subtract, get_bf16=_bfloat16),
        triton_bugs.with_run_time_loop_bounds(),
        np.errstate(all="ignore"),
    ):
        yield


_interpreted = functools.cache(interpreter.InterpretedFunction)


def interpret(function: Any, programs: int, arguments: list[tuple[Any, str]]) -> None:
    """Each argument is a value and its Triton type."""
    with _as_on_a_gpu():
        _interpreted(function)[(programs,)](*(_value(*argument) for argument in arguments))


def _in_float32(operation: Any) -> Any:
    """The interpreter would do arithmetic on the bits of a bfloat16."""

    def compute(*arguments: Any) -> Any:
        if arguments[0].dtype.scalar != tl.bfloat16:
            return operation(_BUILDER, *arguments)
        wide = (_widened(a) if isinstance(a, TensorHandle) else a for a in arguments)
        result = operation(_BUILDER, *wide)
        return result if result.data.dtype == np.bool_ else _cast(result, tl.bfloat16)

    return compute


_subtract = _in_float32(InterpreterBuilder.create_fsub)


def _sum(reduction: Any, tile: Any, _original: Any = ReduceOps.sum) -> Any:
    if tile.dtype != tl.bfloat16:
        return _original(reduction, tile)
    return _original(reduction, tile.to(tl.float32)).to(tl.bfloat16)


class _Executor(interpreter.GridExecutor):
    """The interpreter knows `tl.constexpr` by that spelling, and NineToothed writes it in full."""

    def __init__(self, function: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(function, *arguments, **keywords)
        annotations = function.__annotations__.items()
        self.constexprs = [name for name, kind in annotations if "constexpr" in str(kind)]


def _absent_driver() -> Any:
    """`make` reads an H100's limits from it, and the autotuner keeps its first config unrun."""
    limits = {"max_shared_mem": 232448, "max_num_regs": 1 << 16}
    return types.SimpleNamespace(
        get_current_device=lambda: 0,
        utils=types.SimpleNamespace(get_device_properties=lambda _: limits),
        get_benchmarker=lambda: lambda _, quantiles: [0.0] * len(quantiles),
    )


@contextlib.contextmanager
def stock_kernels() -> Iterator[None]:
    arithmetic = {
        "binary_op": _in_float32(InterpreterBuilder.binary_op),
        "create_fma": _in_float32(InterpreterBuilder.create_fma),
    }
    # Without a GPU there is no driver to hide from another thread.
    driver = {} if torch.cuda.is_available() else {"_active": _absent_driver()}
    with (
        _as_on_a_gpu(),
        patched(_BUILDER, **arithmetic),
        patched(interpreter, GridExecutor=_Executor),
        patched(ReduceOps, sum=_sum),
        patched(triton.runtime.driver, **driver),
    ):
        yield
