"""Drive NineToothed's ahead-of-time path, with or without a GPU."""

from __future__ import annotations

import importlib
import tempfile
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ninetoothed.dtype
import triton
from triton.backends.nvidia import driver as cuda_driver
from triton.tools.compile import CompileArgs, compile_kernel

from ntcompile._compat.ninetoothed import Generator
from ntcompile._compat.overrides import patched, rebound
from ntcompile._compat.triton import cuda_target

# Triton ships the CUDA headers, and finds the driver, for its own launchers.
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


def emit_cpp(
    application: Callable[..., None],
    arranged: Sequence[Any],
    folder: Path,
    arch: int,
    aligned: bool,
    **options: Any,
) -> None:
    """Have `make(caller="cuda")` write one variant of a kernel to `folder`, and link nothing.

    Left alone, it compiles dozens of layouts, each in a subprocess and for the current GPU, and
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

    class WritingGenerator(Generator):
        def __call__(self, *arguments: Any, **keywords: Any) -> str:
            (path := folder / "kernel.py").write_text(super().__call__(*arguments, **keywords))
            return str(path)

    aot = rebound(
        _AOT.aot,
        CodeGenerator=WritingGenerator,
        calculate_default_configs=lambda: (None, None),
        _HEADER_PATH=folder / "ninetoothed.h",
        _enumerate_variant_specs=one_variant,
        _compile=compile_here,
        _generate_launch_func=lambda **_: None,
    )
    driver = types.SimpleNamespace(
        get_current_target=lambda: cuda_target(arch), map_python_to_cpp_type=_c_type
    )
    # Triton's tool asks the driver for its target. Only a build's own processes come here.
    with patched(triton.runtime.driver, _active=driver):
        make = rebound(ninetoothed.make, aot=aot)
        make(lambda: tuple(arranged), application, (), "cuda", output_dir=folder, **options)
