"""Neighbouring ops become a larger op. These modules know FX, and no kernels."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph

from ntcompile.fusions import kv_cache, residual_norm, rope_qk
from ntcompile.fusions.gemm import linear, preload_weights
from ntcompile.passes import clean_up
from ntcompile.passes.attention import gqa, layout, masks, saved_tensors


class Fusion(NamedTuple):
    apply: Callable[[Graph], None]
    # The name that turns it off in `ntops.disable`.
    switch: str | None = None
    in_training: bool = True


# A decode step's fusions come before those that would take its norms and rotations.
FUSIONS = [
    Fusion(saved_tensors.fuse),
    Fusion(gqa.fuse),
    Fusion(masks.fuse),
    Fusion(layout.fuse),
    Fusion(kv_cache.fuse, "cache_write", in_training=False),
    Fusion(linear.fuse, "linear", in_training=False),
    Fusion(preload_weights.fuse, in_training=False),
    Fusion(clean_up.fuse, in_training=False),
    Fusion(rope_qk.fuse),
    Fusion(residual_norm.fuse),
]
