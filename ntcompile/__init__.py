"""A torch.compile backend that runs transformer layers as fused NineToothed kernels.

The names below and `torch.compile(backend="ntops")` are the public interface.
"""

from . import _registration
from ._errors import VerificationError
from ._explain import explain
from ._report import Report

__all__ = ["Report", "VerificationError", "explain"]

_registration.register()
