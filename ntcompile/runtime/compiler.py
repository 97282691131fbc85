"""Compile a kernel for a GPU, and launch the binary with little host work."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import _allocation
from triton.runtime.jit import JITFunction

from ntcompile._compat.torch import current_stream
from ntcompile.runtime.arguments import Argument
from ntcompile.runtime.config import Config
from ntcompile.runtime.kernel import Variant

Launcher = Callable[[int, list[Any]], None]


def compile_for(arch: int, variant: Variant, config: Config, arguments: dict[str, Argument]) -> Any:
    """Triton's compiled kernel. This needs no GPU."""
    assumptions = tuple(
        (name, Argument(value if type == "constexpr" else None, type, multiple_of))
        for name, (value, type, multiple_of) in arguments.items()
    )
    return _compile(arch, variant.function, config, assumptions)


@functools.cache
def _compile(
    arch: int, function: Any, config: Config, assumptions: tuple[tuple[str, Argument], ...]
) -> Any:
    source = ASTSource(
        JITFunction(function),
        signature={name: argument.type for name, argument in assumptions},
        constexprs={name: a.value for name, a in assumptions if a.type == "constexpr"},
        attrs={
            (index,): [["tt.divisibility", argument.multiple_of]]
            for index, (_, argument) in enumerate(assumptions)
            if argument.multiple_of > 1
        },
    )
    options = {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "maxnreg": config.registers,
        "launch_pdl": config.pdl,
        # Keep an application's own assertions, without adding one to every integer operation.
        "debug": True,
        "sanitize_overflow": False,
    }
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)


def _allocate_scratch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device="cuda")


@functools.cache
def launcher(binary: Any, device: int) -> Launcher:
    """A function of the number of programs and the arguments. `device` must be current."""
    # A loaded kernel belongs to one device, so each device loads its own copy.
    loaded = type(binary)(binary.src, binary.metadata_group, binary.hash)
    run, function, metadata = loaded.run, loaded.function, loaded.packed_metadata

    def launch(programs: int, arguments: list[Any], _keep: Any = loaded) -> None:
        run(
            programs, 1, 1, current_stream(device), function, metadata, None, None, None, *arguments
        )

    def launch_with_scratch(programs: int, arguments: list[Any]) -> None:
        # Tensor descriptors need scratch memory. The user's own allocator comes back afterwards.
        token = _allocation._allocator.set(_allocate_scratch)
        try:
            launch(programs, arguments)
        finally:
            _allocation._allocator.reset(token)

    return launch_with_scratch if loaded.metadata.global_scratch_size else launch
