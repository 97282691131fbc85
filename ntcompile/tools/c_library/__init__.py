"""Compile the five basic kernels into a header and a shared library."""
