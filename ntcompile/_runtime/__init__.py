"""Build, cache and launch kernels: the only code that uses NineToothed's and Triton's internals."""

from .arguments import has_aligned_rows
from .card import INTERPRETED, REQUIREMENT, Card, runs_on, tf32_allowed
from .config import Config
from .dispatch import IMPLEMENTATIONS, LOWERINGS, lowers
from .kernel import Clear, Kernel, Operands, Steps
from .plan import Plan

__all__ = [
    "IMPLEMENTATIONS",
    "INTERPRETED",
    "LOWERINGS",
    "REQUIREMENT",
    "Card",
    "Clear",
    "Config",
    "Kernel",
    "Operands",
    "Plan",
    "Steps",
    "has_aligned_rows",
    "lowers",
    "runs_on",
    "tf32_allowed",
]
