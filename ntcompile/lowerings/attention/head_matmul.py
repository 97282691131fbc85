"""A matmul of few rows for each head, with that head's own weight."""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, broadcast, looped, power_of_two, tiled
from ntcompile.lowerings.attention.softmax import gated
from ntcompile.lowerings.attention.two_terms import add_terms, as_terms
from ntcompile.lowerings.pdl import pdl_launch_dependents, pdl_wait, prefetch_rows
from ntcompile.ops.arithmetic import Tile, dot
from ntcompile.runtime import Config, DeviceInfo, Kernel, Launch, Operands, has_aligned_rows

# Triton copies the tiles of a loop asynchronously, and a lone tile through registers.
_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class HeadMatmulConfig(Config):
    block_m: int
    block_n: int
    block_k: int
    tf32: bool
    has_wide_input: bool
    softplus: bool
    # The bytes of a stored row of the weight, if it is fetched while the previous kernel runs, and
    # the dimension that counts those rows.
    prefetch: int
    stored_rows: int

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_n": (16, 32, 64, 128), "num_stages": (2, 3, 4, 5)}


def arrangement(config: HeadMatmulConfig, tensors: Operands) -> Operands:
    """The grid is `[heads, row tiles, column tiles]`."""
    arranged: Operands = {}
    for name, tensor in tensors.items():
        if name == "weight":
            tiles = looped(tiled(tensor, config.block_k, config.block_n), 1)
        elif name == "x":
            tiles = looped(tiled(tensor.flatten(1, 3), config.block_m, config.block_k), 2)
        else:
            tiles = tiled(tensor.flatten(1, 3), config.block_m, config.block_n)
        arranged[name] = broadcast(tiles, arranged["output"].shape) if arranged else tiles
    return arranged


def _prefetch(config: HeadMatmulConfig, weight: Tile, head: Tile) -> None:
    """The programs of a head take the rows of its weight in turns."""
    programs = ntl.num_programs(0) // weight.source.shape[0]
    rows = ntl.program_id(0) % programs + ntl.arange(0, 32 * config.num_warps) * programs
    offsets = head * weight.source.stride(0) + rows * weight.source.stride(config.stored_rows)
    wanted = rows < weight.source.shape[config.stored_rows]
    prefetch_rows(weight.source.data_ptr() + offsets, wanted, config.prefetch)


def application(config, output, x, weight, gate) -> None:
    pdl_launch_dependents(config)
    if config.prefetch:
        _prefetch(config, weight, output.offsets(0))
    pdl_wait(config)
    # The weight is on the left: a warp group's matmul needs 64 rows.
    sums = ntl.zeros((config.block_n, config.block_m * (1 + config.has_wide_input)), ntl.float32)
    for step in range(weight.shape[0]):
        rows = x[step]
        terms = as_terms(rows, weight) if config.has_wide_input else rows
        sums = dot(ntl.trans(weight[step]), ntl.trans(terms), sums, config.tf32)
    products = ntl.trans(sums)
    output = gated(config, add_terms(products) if config.has_wide_input else products, gate)


KERNEL = Kernel(
    "head_matmul",
    arrangement,
    application,
    **dict.fromkeys(("output", "gate"), "heads batch tokens N"),
    x="heads batch tokens K",
    weight="heads K N",
)


def head_matmul(
    gpu: DeviceInfo,
    name: str,
    output: Tensor,
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None = None,
    softplus: bool = False,
) -> Launch:
    """`x @ weight` for `[batch, heads, tokens, size]`. A float32 x keeps its precision."""
    batch, _, tokens, depth = x.shape
    block_k = power_of_two(depth // _STEPS, least=MIN_DOT, most=256 // weight.itemsize)
    stored_rows = 1 if weight.stride(2) == 1 else 2
    stored = weight if stored_rows == 1 else weight.mT
    prefetches = gpu.has_pdl and gpu.has_tma and has_aligned_rows(stored)
    config = HeadMatmulConfig(
        block_m=gpu.coarsened(MIN_DOT, power_of_two(batch * tokens, most=64)),
        block_n=64,
        block_k=block_k,
        tf32=gpu.tf32 and weight.itemsize == 4,
        has_wide_input=x.dtype != weight.dtype,
        softplus=softplus,
        prefetch=stored.shape[2] * weight.itemsize if prefetches else 0,
        stored_rows=stored_rows,
        num_stages=_STEPS if gpu.has_wgmma else 2,
        pdl=gpu.has_pdl,
    )
    rows = {"output": output, "x": x, "gate": gate}
    by_head = {name: t.transpose(0, 1) for name, t in rows.items() if t is not None}
    return KERNEL(gpu.tuned(name, config), **by_head, weight=weight)
