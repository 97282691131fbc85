"""Each op's kernel: its arrangement, its application and its choice of tiles."""

from . import (
    attention,
    attention_backward,
    gate,
    linear,
    mask_tiles,
    matmul_nnz,
    rms_norm,
    rope,
)

__all__ = [
    "attention",
    "attention_backward",
    "gate",
    "linear",
    "mask_tiles",
    "matmul_nnz",
    "rms_norm",
    "rope",
]
