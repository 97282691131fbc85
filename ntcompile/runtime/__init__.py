"""Build, cache and launch kernels: the only code that uses NineToothed's and Triton's internals."""

from ntcompile.runtime.arguments import has_aligned_rows
from ntcompile.runtime.config import Config
from ntcompile.runtime.device import DeviceInfo, tf32_allowed
from ntcompile.runtime.dispatch import IMPLEMENTATIONS, LOWERINGS, lowers
from ntcompile.runtime.kernel import Clear, Kernel, Operands, Steps
from ntcompile.runtime.plan import Plan

__all__ = [
    "IMPLEMENTATIONS",
    "LOWERINGS",
    "Clear",
    "Config",
    "DeviceInfo",
    "Kernel",
    "Operands",
    "Plan",
    "Steps",
    "has_aligned_rows",
    "lowers",
    "tf32_allowed",
]
