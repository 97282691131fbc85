"""Each op's kernel: its arrangement, its application and its choice of tiles."""

from ntcompile.lowerings import (
    activation,
    checksum,
    cross_entropy,
    norm,
    norm_backward,
    rope,
    sampling,
)
from ntcompile.lowerings.attention import backward, block_mask, forward
from ntcompile.lowerings.experts import experts, router
from ntcompile.lowerings.gemm.policy import gemm, matmul_nnz
from ntcompile.lowerings.recurrent import conv, recurrence
