"""Compile for a GPU that need not be there, and launch the binary with little host work.

Triton's public way, `kernel[grid](...)`, asks the driver for the target, and works out the
arguments' types and the binary again at each launch.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver
from triton.compiler import ASTSource, CompiledKernel

# `triton.set_allocator` cannot be undone, since the allocator cannot be read.
from triton.runtime._allocation import _allocator

from ntcompile._compat.torch import current_stream, settle_triton_cache

# Triton decides this once, when it is imported.
INTERPRETED = not isinstance(triton.language.zeros, triton.JITFunction)

Launcher = Callable[[int, list[Any]], None]


def interpreting_stock_kernels() -> contextlib.AbstractContextManager[None]:
    """Let stock `ninetoothed.make` and its kernels work in the interpreter, if that is on.

    Both ask the driver about the GPU, so without one `make` must be called in here too.
    """
    if not INTERPRETED:
        return contextlib.nullcontext()
    from ntcompile._compat.triton_interpreter import stock_kernels  # It imports NumPy.

    return stock_kernels()


def cuda_target(arch: int) -> Any:
    return GPUTarget("cuda", arch, 32)


def compile_function(
    function: Any,
    arch: int,
    signature: Mapping[str, str],
    constants: Mapping[str, Any],
    multiples: Mapping[str, int],
    options: Mapping[str, Any],
) -> Any:
    """`multiples` says what some arguments are known to be multiples of."""
    attributes = {
        (index,): [["tt.divisibility", multiples[name]]]
        for index, name in enumerate(signature)
        if name in multiples
    }
    settle_triton_cache()
    source = ASTSource(triton.JITFunction(function), dict(signature), dict(constants), attributes)
    return triton.compile(source, target=cuda_target(arch), options=options)


def settings() -> list[tuple[str, str]]:
    """The environment's variables that change a binary."""
    return sorted(get_cache_invalidating_env_vars().items())


def state_of(binary: Any) -> dict[str, Any]:
    """What `restored` needs of a kernel that is not loaded. It can be pickled."""
    source = types.SimpleNamespace(signature=binary.src.signature, constants=binary.src.constants)
    kept = {"ptx": binary.asm["ptx"]}
    return vars(binary) | {"src": source, "metadata": binary.metadata._asdict(), "asm": kept}


def restored(state: dict[str, Any]) -> Any:
    binary, metadata = CompiledKernel.__new__(CompiledKernel), state["metadata"]
    vars(binary).update(state, metadata=_metadata_type(tuple(metadata))(**metadata))
    return binary


_metadata_type = functools.cache(functools.partial(collections.namedtuple, "KernelMetadata"))


@functools.cache
def build_launcher(binary: Any) -> None:
    """Triton 3.6 compiles C for each kernel's signature, and keeps that in its cache."""
    if hasattr(driver, "make_launcher"):
        driver.CudaLauncher(binary.src, binary.metadata)


def _allocate_scratch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


@functools.cache
def launcher(binary: Any, device: int) -> Launcher:
    """A function of the number of programs and the arguments. `device` must be current."""
    # A loaded kernel belongs to one device, so each device loads its own copy.
    loaded = copy.copy(binary)
    settle_triton_cache()
    run, function, metadata = loaded.run, loaded.function, loaded.packed_metadata

    def launch(programs: int, arguments: list[Any], _keep: Any = loaded) -> None:
        run(
            programs, 1, 1, current_stream(device), function, metadata, None, None, None, *arguments
        )

    def launch_with_scratch(programs: int, arguments: list[Any]) -> None:
        # Tensor descriptors need scratch memory. The user's own allocator comes back afterwards.
        token = _allocator.set(_allocate_scratch)
        try:
            launch(programs, arguments)
        finally:
            _allocator.reset(token)

    return launch_with_scratch if loaded.metadata.global_scratch_size else launch
