"""The matmul kernels, which ask a part for its code and never for its kind."""
