"""Read and edit functional ATen graphs. Patterns and fusions are written with these helpers.

Three modules say which element is which. They answer different questions:

- `geometry.py`: is this the same memory? It compares the strides of views, at symbolic sizes, and
  stops at a copy. Try it first. Only it can say what a write reaches.
- `layouts.py`: which stored element is this? It follows copies, repeats and gathers, which strides
  cannot, and turns the answer back into a view. It serves weights and pages, of static sizes.
- `indices.py`: what number is this element? It reads a tensor that is computed from `arange` as a
  formula of the position. It serves masks and the indices of writes.
"""
