"""Matmuls in which each row has a weight of its own.

With few rows, a program takes one row, and multiplies element by element. With more, it takes a
tile of rows, and makes a pass for each weight among them. Neighbours mostly have the same.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import ninetoothed.language as ntl
import triton
from torch import Tensor

from ntcompile.lowerings import norm
from ntcompile.lowerings.arranging import (
    MIN_DOT,
    as_pointer,
    broadcast,
    looped,
    power_of_two,
    tiled,
)
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.pdl import pdl_begin, pdl_launch_dependents, pdl_wait
from ntcompile.ops import Normalize
from ntcompile.ops.arithmetic import Tile, dot, f32
from ntcompile.ops.gemm.gathered import GatheredGemm, GatheredLowRank
from ntcompile.ops.norm import MAX_WHOLE_ROW
from ntcompile.runtime import (
    Candidates,
    Config,
    DeviceInfo,
    Kernel,
    Launch,
    Operands,
    Symbol,
    lowers,
)

# With more, the rows that share a weight should share its loads too.
_MAX_SEPARATE_ROWS = 128
# Of the weights, what a program holds in its registers.
_TILE_ELEMENTS = 1 << 13


@dataclass(frozen=True)
class Product:
    stack: Symbol
    output: Symbol
    tile: Symbol


@dataclass(frozen=True, kw_only=True)
class GatheredConfig(Config):
    block_m: int
    block_n: int
    block_k: int
    # How many weights a stack has, how many tiles a row of an output, and how many a row of x.
    count: int
    tiles: int
    steps: int
    products: tuple[Any, ...]
    norm: Any = None
    preloads: bool = False
    scale: float = 1.0


def arrangement(config: GatheredConfig, tensors: Operands) -> Operands:
    arranged: Operands = {}
    for product in config.products:
        stack, output = product.stack.name, product.output.name
        arranged[stack] = as_pointer(tensors.pop(stack))
        arranged[output] = tiled(tensors.pop(output), config.block_m, config.block_n)
    grid = arranged[output].shape
    for name, tensor in tensors.items():
        tiles = tiled(tensor, config.block_m, 1 if name == "ids" else config.block_k)
        arranged[name] = broadcast(looped(tiles, 1) if name in ("x", "normed") else tiles, grid)
    return arranged


def _places(ids: Tile, count: int) -> Tile:
    """A negative index counts from the end. None reads outside the stack."""
    places = ntl.cast(ntl.where(ids < 0, ids + count, ids), ntl.int64)
    return ntl.minimum(ntl.maximum(places, 0), count - 1)


def _load(stack: Tile, places: Tile, outputs: Tile, columns: Tile) -> Tile:
    """The three indices broadcast."""
    offsets = outputs * stack.source.stride(1) + columns * stack.source.stride(2)
    pointers = stack.source.data_ptr() + places * stack.source.stride(0) + offsets
    inside = (outputs < stack.source.shape[1]) & (columns < stack.source.shape[2])
    return f32(ntl.load(pointers, mask=inside, other=0))


def _weights(config: GatheredConfig, stack: Tile, place: Tile, step: Tile) -> Tile:
    outputs = ntl.program_id(0) % config.tiles * config.block_n + ntl.arange(0, config.block_n)
    columns = step * config.block_k + ntl.arange(0, config.block_k)
    return _load(stack, place, outputs[:, None], columns[None, :])


def application(config, x, ids, normed) -> None:
    if config.block_m == 1:
        _multiply_a_row(config, x, ids, normed)
    else:
        _multiply_a_tile(config, x, ids)


def _multiply_a_row(config: GatheredConfig, x: Tile, ids: Tile, normed: Tile) -> None:
    pdl_launch_dependents(config)
    if not config.preloads:
        pdl_wait(config)
    place = _places(ntl.sum(ids), config.count)
    for product in config.products:
        product.tile = _weights(config, product.stack, place, 0)
    if config.preloads:
        pdl_wait(config)

    values = f32(x[0])
    if config.norm is not None:
        values, _ = config.norm.apply(values, x.source.shape[1])
        if ntl.program_id(0) % config.tiles == 0:
            normed[0] = values
    for product in config.products:
        terms = product.tile * values
        for step in range(1, config.steps):
            terms += _weights(config, product.stack, place, step) * f32(x[step])
        product.output = ntl.sum(terms, 1)[None, :] * config.scale


def _multiply_a_tile(config: GatheredConfig, x: Tile, ids: Tile) -> None:
    pdl_begin(config)
    rows = ntl.program_id(0) // config.tiles * config.block_m + ntl.arange(0, config.block_m)
    places = _places(ids, config.count)
    places = ntl.where(rows[:, None] < x.source.shape[0], places, -1)
    for product in config.products:
        result = ntl.zeros((config.block_m, config.block_n), ntl.float32)
        place = ntl.max(places)
        while place >= 0:
            sums = ntl.zeros((config.block_m, config.block_n), ntl.float32)
            for step in range(config.steps):
                weights = ntl.trans(_weights(config, product.stack, place, step))
                sums -= dot(-f32(x[step]), weights, None, False)  # As in `add_dot`.
            result = ntl.where(places == place, sums, result)
            place = ntl.max(ntl.where(places < place, places, -1))
        product.output = result * config.scale


KERNEL = Kernel("gathered_gemm", arrangement, application, x="m K", ids="m _", normed="m K")


def _tiles(gpu: DeviceInfo, call: GatheredGemm[Tensor]) -> dict[str, Any]:
    rows, (_, outputs, width) = len(call.x), call.stacks[0].shape
    if rows > _MAX_SEPARATE_ROWS:
        block_n = power_of_two(outputs, MIN_DOT, most=128)
        return {
            "block_m": gpu.coarsened(32 if block_n == 128 else MIN_DOT, 128),
            "block_n": block_n,
            "block_k": gpu.coarsened(MIN_DOT if block_n > 32 else 64, power_of_two(width, MIN_DOT)),
        }
    block_k = power_of_two(width, most=MAX_WHOLE_ROW)
    most = power_of_two(outputs, most=max(_TILE_ELEMENTS // block_k, 1))
    # Only latency counts, so each SM gets a program if there are enough.
    block_n = gpu.coarsened(power_of_two(rows * outputs // (2 * gpu.num_sms), most=most), most)
    num_warps = power_of_two(block_n * block_k // 256, most=8)
    return {"block_m": 1, "block_n": block_n, "block_k": block_k, "num_warps": num_warps}


def _launch(
    gpu: DeviceInfo, call: GatheredGemm[Tensor], outputs: list[Tensor], scale: float = 1.0
) -> Launch:
    binding, tiles, products = Binding(), _tiles(gpu, call), []
    for stack, output in zip(call.stacks, outputs):
        operands = binding.operand(stack, "_ N K", "stack"), binding.operand(output, "m N", "y")
        products.append(Product(*operands, Symbol(f"{operands[0].name}_tile")))
    config = GatheredConfig(
        **tiles,
        count=len(call.stacks[0]),
        tiles=triton.cdiv(outputs[0].shape[1], tiles["block_n"]),
        steps=triton.cdiv(call.x.shape[1], tiles["block_k"]),
        products=tuple(products),
        norm=binding.norm(call.norm),
        preloads=call.preload_weights,
        scale=scale,
        pdl=gpu.has_pdl and tiles["block_m"] == 1,
    )
    normed = None if call.norm is None else outputs[-1]
    return KERNEL(config, binding.tensors, x=call.x, ids=call.ids[:, None], normed=normed)


@lowers(GatheredGemm)
def lower(gpu: DeviceInfo, call: GatheredGemm[Tensor], outputs: list[Tensor]) -> Candidates:
    if call.norm is None or len(call.x) <= _MAX_SEPARATE_ROWS:
        yield [_launch(gpu, call, outputs)]
        return
    first: Any = norm.lower(gpu, Normalize(x=call.x, norm=call.norm, order=(0, 1)), outputs[-1:])
    yield [*next(first), _launch(gpu, replace(call, x=outputs[-1], norm=None), outputs[:-1])]


# A `GatheredLowRank`: written out, or within the matmul for few rows.


def write_update(gpu: DeviceInfo, part: GatheredLowRank[Tensor], output: Tensor) -> Launch:
    call = GatheredGemm(x=part.left, ids=part.ids, stacks=(part.right,))
    return _launch(gpu, call, [output], part.scale)


def arrange_update(config: Any, projection: Any, load: Any, tensors: Operands) -> Operands:
    """A program takes as much of the rank at a time as its registers hold."""
    most = max(_TILE_ELEMENTS // (config.block_n * config.block_m), 4)
    ranks = power_of_two(tensors[load.left.name].shape[1], most=most)
    left = looped(tiled(tensors[load.left.name], config.block_m, ranks), 1)
    ids = tiled(tensors[load.ids.name], config.block_m, 1)
    return {
        load.operand.name: as_pointer(tensors[load.operand.name]),
        load.left.name: left.squeeze(1)[:1].expand((projection.end,)),
        load.ids.name: ids.squeeze(1)[:1].expand((projection.end,)),
    }


def _right_factors(config: Any, projection: Any, load: Any, step: Tile) -> Tile:
    """As [outputs, rows, ranks]."""
    first = (ntl.program_id(0) - projection.start) * config.block_n
    outputs = first + ntl.arange(0, config.block_n)
    ranks = step * load.left.dtype.shape[1] + ntl.arange(0, load.left.dtype.shape[1])
    places = _places(load.ids, load.operand.source.shape[0])[None, :, :]
    return _load(load.operand, places, outputs[:, None, None], ranks[None, None, :])


def preload_updates(config: Any, projection: Any, rows: Any) -> None:
    for load in rows.epilogue.loads:
        if load.ids is not None:
            load.variable = _right_factors(config, projection, load, 0)


def gathered_update(config: Any, projection: Any, load: Any) -> Tile:
    sums = ntl.sum(load.variable * f32(load.left[0])[None, :, :], 2)
    for step in range(1, load.left.shape[0]):
        factors = _right_factors(config, projection, load, step)
        sums += ntl.sum(factors * f32(load.left[step])[None, :, :], 2)
    return sums * load.scale
