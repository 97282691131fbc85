"""Compile the five basic kernels into a header and a shared library."""

from ntcompile.tools.c_library.library import build
from ntcompile.tools.c_library.variants import Grid

__all__ = ["Grid", "build"]
