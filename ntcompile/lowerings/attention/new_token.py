"""What an attention does to its new tokens first: norms, rotation and the cache write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.attention.paging import row_address
from ntcompile.ops import Attention, CachedAttention, Norm
from ntcompile.ops.arithmetic import Tile, f32
from ntcompile.ops.attention.fused import FusedAttention, JointNorm
from ntcompile.runtime import Config, Kernel, Operands, Symbol

SHAPES = {"position": "batch queries", **dict.fromkeys(("cos", "sin"), "batch queries TABLE")}
# A norm's weight has its operand's shape and tiles, and its name with this ending.
WEIGHT = "_weight"


@dataclass(frozen=True)
class HeadNorm:
    """A norm over `width` elements: those of a head, or if it `is_joint` of all a token's heads."""

    norm: Norm[Any]
    width: int
    is_joint: bool

    def apply(self, values: Tile, all_heads: Tile) -> Tile:
        if self.is_joint:
            whole = f32(all_heads)
            return self.norm.weighted(values * self.norm.factor(whole * whole, self.width, None))
        normed, _ = self.norm.apply(values, self.width)
        return normed


@dataclass(frozen=True, kw_only=True)
class NewTokenConfig(Config):
    # How many elements of a head are rotated, and how many entries a table has for them.
    rotated: int = 0
    table_size: int = 0
    # Whether the results of a pair are neighbours, and whether only its inputs are.
    interleaved: bool = False
    to_halves: bool = False
    query_norm: HeadNorm | None = None
    key_norm: HeadNorm | None = None
    value_norm: HeadNorm | None = None
    consecutive: bool = False


class NewTokens:
    """What the steps before the attention add to a launch of `kernel`.

    `view` gives an operand of `[batch, heads, tokens, size]` the dimensions that the kernel wants.
    """

    def __init__(
        self, call: Attention[Tensor], kernel: Kernel, view: Callable[[str, Tensor], Tensor]
    ) -> None:
        self.kernel, self.view = kernel, view
        self.operands: Operands = {}
        self.parts: dict[Symbol, Any] = {}
        self.fields: dict[str, Any] = {}
        batch, _, tokens, head_size = call.query.shape
        if isinstance(call, FusedAttention) and call.prepares_query:
            self.fields["query_norm"] = self._bind("query", call.query, call.query_norm)
        if isinstance(call, FusedAttention) and call.cos is not None and call.sin is not None:
            for name, table in (("cos", call.cos), ("sin", call.sin)):
                self.operands[name] = table.expand(batch, 1, tokens, -1)[:, 0]
            self.fields |= {
                "rotated": call.rotated or head_size,
                "table_size": call.cos.shape[-1],
                "interleaved": call.interleaved and not call.to_halves,
                "to_halves": call.to_halves,
            }
        if isinstance(call, CachedAttention):
            if call.position is not None:
                self.operands["position"] = call.position.expand(batch, tokens)
            self.fields |= {
                "key_norm": self._bind("new_key", call.new_key, call.key_norm),
                "value_norm": self._bind("new_value", call.new_value, call.value_norm),
                "consecutive": call.consecutive and tokens > 1,
            }

    def _bind(self, name: str, heads: Tensor, norm: Norm[Tensor] | None) -> HeadNorm | None:
        """One kernel serves every eps."""
        self.operands[name] = self.view(name, heads)
        if norm is None:
            return None
        symbols: dict[str, Any] = {"eps": Symbol(f"{name}_eps")}
        self.parts[symbols["eps"]] = norm.eps
        _, count, _, size = heads.shape
        if norm.weight is not None:
            symbols["weight"] = Symbol(name + WEIGHT, self.kernel.shapes[name])
            weights = norm.weight.unflatten(0, (-1, 1, size)).expand(heads.shape)
            self.parts[symbols["weight"]] = self.view(name, weights)
        is_joint = isinstance(norm, JointNorm)
        width = count * size if is_joint else size
        return HeadNorm(Norm(**symbols, offset=norm.offset), width, is_joint)


def table_row(config: Any, table: Tile, batch: Tile, token: Tile) -> Tile:
    """The entry of a RoPE table for each element of a head."""
    if table is None:
        return None
    elements = ntl.arange(0, config.key_size)
    entries = elements
    if config.table_size != config.rotated:
        entries = elements // 2 if config.interleaved else elements % config.table_size
    row = table.source.data_ptr() + batch * table.source.stride(0) + token * table.source.stride(1)
    inside = elements < config.rotated
    return f32(ntl.load(row + entries * table.source.stride(2), mask=inside, other=0))[None, :]


def _picked(values: Tile, columns: Tile) -> Tile:
    return ntl.gather(values, ntl.broadcast_to(columns, values.shape), 1)


def prepare(config: Any, heads: Tile, all_heads: Tile, norm: Any, cos: Tile, sin: Tile) -> Tile:
    """Some `heads` of a token, after their norm and their rotation."""
    values = f32(heads)
    if norm is not None:
        values = norm.apply(values, all_heads)
    if cos is None:
        return values
    elements = ntl.arange(0, config.key_size)[None, :]
    if config.to_halves:
        sources = elements % (config.rotated // 2) * 2 + elements // (config.rotated // 2)
        values = _picked(values, ntl.where(elements < config.rotated, sources, elements))
    if config.interleaved:
        leads = elements % 2 == 0
        partners = elements ^ 1
    else:
        leads = elements < config.rotated // 2
        partners = (elements + config.rotated // 2) % config.rotated
    others = _picked(values, partners)
    turned = values * cos + ntl.where(leads, -others, others) * sin
    if config.rotated == config.key_size:
        return turned
    return ntl.where(elements < config.rotated, turned, values)


def capacity(cache: Tile, paged: bool) -> Tile:
    """How many slots a position can name."""
    return cache.source.shape[0] * cache.source.shape[2] if paged else cache.source.shape[2]


def slot_of(config: Any, position: Tile, batch: Tile, token: Tile, length: Tile) -> Tile:
    if position is None:
        return length - 1
    row = position.source.data_ptr() + batch * position.source.stride(0)
    index = ntl.load(row + token * position.source.stride(1))
    if config.consecutive:
        index += token
    return ntl.where(index < 0, index + length, index)


def write(
    cache: Tile, paged: bool, batch: Tile, heads: Tile, slot: Tile, rows: Tile, size: int
) -> None:
    """`heads` is one head, or a column of them."""
    elements = ntl.arange(0, size)[None, :]
    page = slot // cache.source.shape[2] if paged else batch
    start = row_address(cache, page, heads, slot % cache.source.shape[2] if paged else slot)
    inside = (slot >= 0) & (slot < capacity(cache, paged)) & (elements < cache.source.shape[3])
    inside &= heads < cache.source.shape[1]
    ntl.store(start + elements * cache.source.stride(3), rows, mask=inside)


def assert_inside(position: Tile, slot: Tile, length: Tile) -> None:
    if position is not None:
        inside = (slot >= 0) & (slot < length)
        ntl.device_assert(inside, "index out of bounds: the KV cache is full")
