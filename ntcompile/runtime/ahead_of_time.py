"""Drive NineToothed's ahead-of-time path, with or without a GPU."""

from __future__ import annotations

import contextlib
import importlib
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ninetoothed.dtype
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as cuda_driver
from triton.tools.compile import CompileArgs, compile_kernel

CUDA_HEADERS = cuda_driver.include_dirs[0]

_AOT: Any = importlib.import_module("ninetoothed.aot")


def driver_folders() -> list[str]:
    """Where libcuda is, if this machine has one."""
    try:
        return cuda_driver.libcuda_dirs()
    except (AssertionError, OSError):
        return []


def _c_type(triton_type: str) -> str:
    return "float" if triton_type == "fp32" else cuda_driver.ty_to_cpp(triton_type)


@contextlib.contextmanager
def emitting_cpp(folder: Path, capability: int, aligned: bool) -> Iterator[None]:
    """Have `make(caller="cuda")` write one variant of a kernel to `folder`, and link nothing.

    Left alone, it compiles dozens of layouts, each in a subprocess and for the current card, and
    assumes of all that pointers and strides are multiples of 16. Here the last dimension is
    contiguous, and only an `aligned` variant assumes more.
    """

    def one_variant(names: Any, tensors: Any, find: Any) -> list[Any]:
        *_, innermost = _AOT._per_tensor_dim_options(names, tensors, find)
        last = tuple(innermost.items())
        types = ninetoothed.dtype.int32, ninetoothed.dtype.int64
        return [("dense", last if aligned else (), last, *types)]

    def compile_here(path: str, name: str, signature: str, grid: str, *schedule: int) -> Any:
        signature = signature.replace("fp64", "fp32")  # Double precision would spread.
        with tempfile.TemporaryDirectory() as scratch:
            arguments = CompileArgs(
                path=str(path),
                kernel_name=name,
                signature=signature if aligned else signature.replace(":16", ""),
                grid=grid,
                num_warps=schedule[0],
                num_stages=schedule[1],
                out_path=Path(scratch, name),
            )
            _, files = compile_kernel(arguments)
            return files[0].name.split(".")[1], {file.name: file.read_text() for file in files}

    target = GPUTarget("cuda", capability, 32)
    stand_in = types.SimpleNamespace(
        get_current_target=lambda: target, map_python_to_cpp_type=_c_type
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", stand_in),
        mock.patch.multiple(
            _AOT,
            _HEADER_PATH=folder / "ninetoothed.h",
            _enumerate_variant_specs=one_variant,
            _compile=compile_here,
            _generate_launch_func=lambda **_: None,
        ),
    ):
        yield
