"""What each op means: its schema, its outputs and its reference in plain PyTorch."""

from .attention import Attention, AttentionBackward, Sdpa
from .base import OPS, Op
from .cached_attention import CachedAttention
from .gate import Gate
from .linear import Linear
from .masking import MaskTiles
from .matmul_nnz import MatmulNnz
from .rms_norm import RmsNorm
from .rope import Rope

__all__ = [
    "OPS",
    "Attention",
    "AttentionBackward",
    "CachedAttention",
    "Gate",
    "Linear",
    "MaskTiles",
    "MatmulNnz",
    "Op",
    "RmsNorm",
    "Rope",
    "Sdpa",
]
