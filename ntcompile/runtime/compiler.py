"""Compile a kernel for a GPU, once for each set of assumptions about its arguments."""

from __future__ import annotations

import functools
from typing import Any

from triton import OutOfResources, TritonError

from ntcompile._compat import triton as compat
from ntcompile.progress import showing
from ntcompile.runtime import cache
from ntcompile.runtime.arguments import Argument
from ntcompile.runtime.config import Config
from ntcompile.runtime.device import DeviceInfo
from ntcompile.runtime.kernel import Variant

# The columns of tensor memory in an SM that has any.
_TENSOR_MEMORY = 512


def compile_for(
    gpu: DeviceInfo, variant: Variant, config: Config, arguments: dict[str, Argument]
) -> Any:
    """Triton's compiled kernel, or `OutOfResources`. This needs no GPU."""
    assumptions = tuple(
        (name, Argument(value if type == "constexpr" else None, type, multiple_of))
        for name, (value, type, multiple_of) in arguments.items()
    )
    binary = _compile(gpu.arch, variant, config, assumptions)
    if isinstance(binary, Exception):
        raise binary.with_traceback(None)
    if binary.metadata.shared > gpu.shared_memory:
        raise OutOfResources(binary.metadata.shared, gpu.shared_memory, "shared memory")
    if (binary.metadata.tmem_size or 0) > _TENSOR_MEMORY:
        raise OutOfResources(binary.metadata.tmem_size, _TENSOR_MEMORY, "tensor memory")
    return binary


@functools.cache
def _compile(
    arch: int, variant: Variant, config: Config, assumptions: tuple[tuple[str, Argument], ...]
) -> Any:
    """The compiler's error is a result too, or each new length would wait for it again."""
    options = {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "maxnreg": config.registers,
        "launch_pdl": config.pdl,
        # Keep an application's own assertions, without adding one to every integer operation.
        "debug": True,
        "sanitize_overflow": False,
    }
    # Triton has a cache too, but must parse a kernel to look it up.
    key = arch, variant.source, options, assumptions, compat.settings()
    if (stored := cache.load(path := cache.cache_path("binaries", key))) is not None:
        return compat.restored(stored)
    types = {name: argument.type for name, argument in assumptions}
    constants = {name: a.value for name, a in assumptions if a.type == "constexpr"}
    multiples = {name: a.multiple_of for name, a in assumptions if a.multiple_of > 1}
    try:
        with showing(f"building the kernel {variant.name}"):
            function = variant.function
            binary = compat.compile_function(function, arch, types, constants, multiples, options)
    except (TritonError, RuntimeError) as error:
        return error
    cache.store(path, compat.state_of(binary))
    return binary
