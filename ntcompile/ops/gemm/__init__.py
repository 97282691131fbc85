"""A matmul made of parts: a prologue, weights in some format, and epilogues.

A part is one class. It has a `reference` in PyTorch, and beside it the methods that a kernel
inlines, whose docstrings begin with "Kernel:".
"""
