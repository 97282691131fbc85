"""The backend's kernels in their portable form, for each point of a grid of parameters."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ntcompile.errors import UsageError
from ntcompile.lowerings import activation, norm, rope
from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.lowerings.attention import prefill
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.gemm.kernels import tiled
from ntcompile.lowerings.gemm.kernels.output import BoundCount
from ntcompile.ops import Norm
from ntcompile.ops.attention.attention import MAX_HEAD_SIZE
from ntcompile.ops.gemm.epilogues import Activate, Add, Square
from ntcompile.ops.matmul_nnz import Count
from ntcompile.runtime import Config, Kernel, Symbol

# In the order of the header's enums.
DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_ACTIVATIONS = _PLAIN, _RELU, _RELU_SQUARED = range(3)

_OTHER_TYPES = {"eps": "fp32", "scale": "fp32", "upper": "i32", "counts": "i64"}
# What every supported GPU gives one program.
_SHARED_MEMORY = 99 << 10


@dataclasses.dataclass(frozen=True)
class Grid:
    dtypes: Sequence[str]
    head_sizes: Sequence[int]
    tiles: Sequence[int]

    def __post_init__(self) -> None:
        if any(size % 2 or size > MAX_HEAD_SIZE for size in self.head_sizes):
            raise UsageError(f"a head size is even, and at most {MAX_HEAD_SIZE}")

    def variants(self) -> list[Variant]:
        points = itertools.product(dict.fromkeys(self.dtypes), (True, False))
        return [variant for point in points for variant in self._variants(*point)]

    def _variants(self, dtype: str, aligned: bool) -> Iterator[Variant]:
        head_sizes, tiles = dict.fromkeys(self.head_sizes), dict.fromkeys(self.tiles)
        yield Variant("rms_norm", dtype, aligned)
        yield Variant("silu_mul", dtype, aligned)
        for head_size in head_sizes:
            yield Variant("rope", dtype, aligned, head_size)
            yield from (Variant("attention", dtype, aligned, head_size, tile) for tile in tiles)
        for tile, relu, biased in itertools.product(tiles, _ACTIVATIONS, (False, True)):
            yield Variant("matmul_nnz", dtype, aligned, 0, tile, relu, biased)


@dataclasses.dataclass(frozen=True)
class Variant:
    """One compiled kernel. A parameter that its op does not have is zero."""

    op: str
    dtype: str
    aligned: bool
    head_size: int = 0
    tile: int = 0
    activation: int = 0
    biased: bool = False

    @property
    def parameters(self) -> list[int]:
        """As in the `Key` of entry_points.cpp."""
        return [list(DTYPES).index(self.dtype), *map(int, dataclasses.astuple(self)[2:])]

    @property
    def name(self) -> str:
        return "_".join(map(str, ("ntops", self.op, *self.parameters)))

    def type_of(self, operand: str) -> str:
        return _OTHER_TYPES.get(operand, DTYPES[self.dtype])

    def definition(self) -> tuple[Kernel, Config, dict[str, Any]]:
        """The kernel, its config, and each operand's shape in the application's order."""
        return _DEFINITIONS[self.op](self)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2


def _rms_norm(_: Variant) -> Any:
    operands: Any = {name: Symbol(name) for name in ("weight", "eps")}
    config = norm.NormConfig(block_m=1, block_n=2048, one_chunk=False, norm=Norm(**operands))
    rows = ("rows", "width")
    return norm.KERNEL, config, {"output": rows, "x": rows, "weight": (1, "width"), "eps": ()}


def _silu_mul(_: Variant) -> Any:
    config = activation.GatedActivationConfig(
        block_m=2, block_n=1024, activation="silu", slope=1.0, up_shift=0.0
    )
    return activation.KERNEL, config, dict.fromkeys(("output", "gate", "up"), ("rows", "width"))


def _rope(variant: Variant) -> Any:
    pairs = variant.head_size // 2
    in_halves: Any = dict.fromkeys(
        ("interleaved_in", "interleaved_out", "interleaved_tables"), False
    )
    config = rope.RopeConfig(block_m=16, pairs=power_of_two(pairs), **in_halves)
    operands = ("q_output", "q_x", "q_cos", "q_sin")
    return rope.KERNEL, config, dict.fromkeys(operands, ("tokens", "heads", 2, pairs))


def _attention(variant: Variant) -> Any:
    size = power_of_two(variant.head_size, least=MIN_DOT)
    tile_bytes = variant.tile * size * variant.itemsize
    config = prefill.ForwardConfig(
        block_m=variant.tile,
        block_n=variant.tile,
        key_size=size,
        value_size=size,
        additive=False,
        tf32=False,
        empty_is_nan=False,
        largest_block=variant.tile,
        num_warps=8 if variant.tile * size > 64 * 128 else 4,
        num_stages=max(min(_SHARED_MEMORY // (2 * tile_bytes) - 1, 3), 1),
    )
    heads = ("batch", "kv_heads", "group")
    queries, keys = ((*heads, length, variant.head_size) for length in ("queries", "keys"))
    tensors = {"output": queries, "query": queries, "key": keys, "value": keys}
    return prefill.KERNEL, config, {**tensors, "scale": (), "upper": ()}


def _matmul_nnz(variant: Variant) -> Any:
    biased = (Add(torch.empty(0, device="meta")),) if variant.biased else ()
    binding = Binding()
    config = tiled.TiledConfig(
        block_m=variant.tile,
        block_n=variant.tile,
        block_k=MIN_DOT if variant.itemsize == 4 else 64,
        blocked=variant.itemsize == 4,
        epilogue=binding.epilogue((*biased, Activate("relu")) if variant.activation else biased, 0),
        after_rounding=binding.epilogue((Square(),) * (variant.activation == _RELU_SQUARED), 0),
        counts=(BoundCount(Count(), Symbol("counts", "n")),),
        tf32=False,
        num_warps=8 if variant.tile == 128 else 4,
        num_stages=3,
    )
    shapes = {"y": ("m", "n"), "counts": ("n",), "a": ("m", "k"), "b": ("k", "n")}
    return tiled.KERNEL, config, shapes | {bias.name: (1, "n") for bias in binding.tensors}


_DEFINITIONS = {
    "rms_norm": _rms_norm,
    "silu_mul": _silu_mul,
    "rope": _rope,
    "attention": _attention,
    "matmul_nnz": _matmul_nnz,
}
