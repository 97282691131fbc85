"""A float32 operand of a 16-bit matmul, as a rounded term and what the rounding lost."""

from __future__ import annotations

import ninetoothed.language as ntl

from ntcompile.ops.arithmetic import INFINITY, Tile, f32, rounded


def as_terms(wide: Tile, narrow: Tile) -> Tile:
    """Two rows in the dtype of the operand `narrow` for each row of `wide`."""
    leading = rounded(wide, narrow)
    lost = rounded(ntl.where(ntl.abs(wide) < INFINITY, wide - f32(leading), 0.0), narrow)
    # After a `join`, Triton would lay the other operand out in a way that it cannot pipeline.
    is_first = ntl.arange(0, 2)[None, :, None] == 0
    pairs = ntl.where(is_first, leading[:, None, :], lost[:, None, :])
    return ntl.reshape(pairs, (2 * wide.shape[0], wide.shape[1]))


def add_terms(products: Tile) -> Tile:
    """One row for each two of a matmul of `as_terms`."""
    return ntl.sum(ntl.reshape(products, (products.shape[0] // 2, 2, products.shape[1])), 1)
