"""What each op means: its schema, its outputs and its reference in plain PyTorch."""
# ruff: noqa: E402  (A missing library gets its own message first.)

from ntcompile.dependencies import require_module

require_module("ninetoothed")

from ntcompile.ops.activation import GatedActivation
from ntcompile.ops.attention.attention import Attention, AttentionBackward, Sdpa
from ntcompile.ops.attention.cached import CachedAttention
from ntcompile.ops.attention.masking import BlockMask
from ntcompile.ops.base import OPS, Op
from ntcompile.ops.checksum import Checksum
from ntcompile.ops.cross_entropy import LinearCrossEntropy
from ntcompile.ops.experts import Experts, Route, RoutedExperts
from ntcompile.ops.gemm import codebooks, integers, scales  # A saved graph names their parts.
from ntcompile.ops.gemm.gathered import GatheredGemm
from ntcompile.ops.gemm.gemm import Dequantize, Gemm
from ntcompile.ops.gemm.rounding import Round
from ntcompile.ops.matmul_nnz import MatmulNnz
from ntcompile.ops.norm import Norm, Normalize, RmsNormBackward
from ntcompile.ops.rope import Rope
from ntcompile.ops.sampling import Sample
from ntcompile.ops.user_kernel import UserKernel
