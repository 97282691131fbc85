"""Read and edit functional ATen graphs. Patterns and fusions are written with these helpers."""
