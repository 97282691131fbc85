"""From the codes that a file holds to the parts that our kernels read fastest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ntcompile.loading.files import require_scheme
from ntcompile.ops.gemm.codebooks import Codebook
from ntcompile.ops.gemm.integers import Integers, Interleaved
from ntcompile.ops.gemm.quantised import DOT_COLUMNS, Quantised
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.gemm.scales import Nibbles, Rescaled

# Gives some rows of a weight's codes, with a byte for each.
Rows = Callable[[slice], Tensor]

# As the group of a `Rounding`: all the rows of an input.
WHOLE_INPUT = -1

_CHUNK_ELEMENTS = 1 << 20
_MIN_GROUP = 8


class Packed(NamedTuple):
    """A layer's weight, and what is done to its input."""

    weight: Any
    rounding: Rounding[Tensor] | None = None
    # Column `j` of the weight multiplies input `order[j]`.
    order: Tensor | None = None


def fields(words: Tensor, bits: int) -> Tensor:
    """The codes in each row of `words`, the lowest first, with a byte for each."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _paired(nibbles: Tensor) -> Tensor:
    even = F.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return (even[..., ::2] | even[..., 1::2] << 4).contiguous()


def group_of(size: int | None, width: int) -> int:
    """The columns that share a scale, where zero is a whole row."""
    group = size if size is not None and 0 < size < width else 0
    require_scheme(
        group % _MIN_GROUP == 0, f"groups of {size}, which is no multiple of {_MIN_GROUP}"
    )
    return group


def count_of(block: int, size: int) -> int:
    return -(-size // (block or size))


def _in_chunks(rows: Rows, shape: tuple[int, ...], pack: Callable[[Tensor], Tensor]) -> Tensor:
    """Unpacked codes take several times the room of the packed ones."""
    count, step = math.prod(shape[:-1]), max(_CHUNK_ELEMENTS // shape[-1] // 8, 1) * 8
    sample = pack(rows(slice(0, 8)))
    words = sample.new_empty((count, sample.shape[1]))
    for start in range(0, count, step):
        words[start : start + step] = pack(rows(slice(start, start + step)))
    return words.view(*shape[:-1], -1)


def codes_of(rows: Rows, shape: tuple[int, ...], bits: int, group: int) -> Integers:
    """Unsigned codes, interleaved as deeply as their rows and their groups allow."""
    if bits == 8 or shape[-1] % 2:
        return Integers(_in_chunks(rows, shape, lambda codes: codes), bits)
    if depth := math.gcd(shape[-1], group, 128) // 32:
        words = _in_chunks(rows, shape, lambda codes: Interleaved.words_of(codes, depth))
        return Interleaved(words, depth=depth)
    return Integers(_in_chunks(rows, shape, _paired), bits, shifts=(0, 4))


def codebook_of(rows: Rows, shape: tuple[int, ...], values: tuple[float, ...]) -> Codebook:
    """At the least depth, a thread's load has neighbouring columns, so any group can scale it."""
    return Codebook(codes_of(rows, shape, 4, 32), values)


def _less_zeros(codes: Any, zeros: Tensor, block_n: int, block_k: int) -> Rescaled:
    """Two share a byte where one step of a kernel holds both of their groups."""
    is_code = zeros.dtype == torch.uint8
    if is_code and codes.bits == 4 and block_k and DOT_COLUMNS % (2 * block_k) == 0:
        return Nibbles(codes, "sub", _paired(zeros), block_n, block_k, is_code)
    return Rescaled(codes, "sub", zeros.contiguous(), block_n, block_k, is_code)


def affine(
    codes: Quantised, zeros: Tensor | int, scales: Tensor, block_n: int, block_k: int
) -> Rescaled:
    """`(codes - zeros) * scales`. Zero points of dtype uint8 lie in the range of the codes."""
    if isinstance(zeros, Tensor):
        codes = _less_zeros(codes, zeros, block_n, block_k)
    elif zeros:
        codes = Rescaled(codes, "sub", float(zeros))
    return Rescaled(codes, "mul", scales.contiguous(), block_n, block_k)
