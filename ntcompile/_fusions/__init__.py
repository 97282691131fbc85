"""Neighbouring ops become a larger op. These modules know FX, and no kernels."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph

from . import (
    attention_layout,
    cache_write,
    grouped_heads,
    leftovers,
    linear,
    masks,
    residual_norm,
    rope_pairs,
    settled_weights,
    snapshots,
)


class Fusion(NamedTuple):
    apply: Callable[[Graph], None]
    # The name that turns it off in `ntops.disable`.
    switch: str | None = None
    in_training: bool = True


# A decode step's fusions come before those that would take its norms and rotations.
FUSIONS = [
    Fusion(snapshots.fuse),
    Fusion(grouped_heads.fuse),
    Fusion(masks.fuse),
    Fusion(attention_layout.fuse),
    Fusion(cache_write.fuse, "cache_write", in_training=False),
    Fusion(linear.fuse, "linear", in_training=False),
    Fusion(settled_weights.fuse, in_training=False),
    Fusion(leftovers.fuse, in_training=False),
    Fusion(rope_pairs.fuse),
    Fusion(residual_norm.fuse),
]
