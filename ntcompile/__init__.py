"""A torch.compile backend that runs transformer layers as fused NineToothed kernels.

The names below and `torch.compile(backend="ntops")` are the public interface.
"""

from ntcompile import registration
from ntcompile.errors import VerificationError
from ntcompile.explain import explain
from ntcompile.generation import attach, detach, generate, generate_batch, release_cache
from ntcompile.loading import from_pretrained
from ntcompile.pattern import Pattern
from ntcompile.report import Report

__all__ = [
    "Pattern",
    "Report",
    "VerificationError",
    "attach",
    "detach",
    "explain",
    "from_pretrained",
    "generate",
    "generate_batch",
    "release_cache",
]
__version__ = "0.2.0"

registration.register()
