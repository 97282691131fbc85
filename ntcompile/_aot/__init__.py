"""Compile the five basic kernels into a header and a shared library."""

from .library import build
from .variants import Grid

__all__ = ["Grid", "build"]
