"""Matmuls. `policy/` ranks the `kernels/` and sizes their tiles. Their parts are in `ops/gemm/`."""
