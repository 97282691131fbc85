"""A matmul of few rows that reads only the rows of a (K, N) weight whose inputs are not zero.

A program lists the nonzero inputs of its split of K, and gathers their rows. A second kernel adds
the splits' sums, with no atomics, so that runs give the same bits.
"""

from __future__ import annotations

from dataclasses import dataclass

import ninetoothed.language as ntl
import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, as_pointer, broadcast, power_of_two, tiled
from ntcompile.lowerings.binding import Binding, apply_epilogue, load_operands
from ntcompile.lowerings.gemm.kernels.output import OutputConfig, arrange_output
from ntcompile.lowerings.pdl import pdl_wait
from ntcompile.ops import Gemm
from ntcompile.ops.arithmetic import Tile, dot, f32, rounded
from ntcompile.runtime import Config, DeviceInfo, Kernel, Operands, Steps

_MAX_SPLITS = 64
_MIN_SPLIT = 256
# What one warp reads with one load.
_WARP_BYTES = 512


@dataclass(frozen=True, kw_only=True)
class SkipConfig(Config):
    block_m: int
    block_n: int
    block_k: int
    split_size: int
    tf32: bool
    # Whether the second kernel starts early, which it may even where this one does not.
    launches_sum: bool

    def alternatives(self) -> dict[str, tuple[int, ...]]:
        return {"block_n": (128, 256, 512), "block_k": (16, 32, 64), "num_warps": (2, 4, 8)}


def arrangement(config: SkipConfig, tensors: Operands) -> Operands:
    sums = tiled(tensors["sums"], config.block_m, config.block_n).squeeze(1)
    x = tiled(tensors["x"], config.block_m, config.split_size).squeeze(0).unsqueeze(1)
    pointers = {name: as_pointer(tensors[name]) for name in ("weight", "lists")}
    return {"sums": sums, "x": broadcast(x, sums.shape), **pointers}


def _gathered(
    config: SkipConfig, sums: Tile, x: Tile, weight: Tile, listed: Tile, start: Tile, count: Tile
) -> tuple[Tile, Tile]:
    """One step's listed inputs, and their rows of the weight."""
    slots = start + ntl.arange(0, config.block_k)
    places = ntl.load(listed + slots, mask=slots < count, other=0)
    rows, columns = sums.offsets(1)[:, None], sums.offsets(2)[None, :]
    inputs = ntl.load(
        x.source.data_ptr() + rows * x.source.stride(0) + places[None, :] * x.source.stride(1),
        mask=(rows < x.source.shape[0]) & (slots < count)[None, :],
        other=0,
    )
    offsets = places[:, None] * weight.source.stride(0) + columns * weight.source.stride(1)
    inside = (slots < count)[:, None] & (columns < weight.source.shape[1])
    return inputs, ntl.load(weight.source.data_ptr() + offsets, mask=inside, other=0)


def application(config, sums, x, weight, lists) -> None:
    pdl_wait(config)
    is_used = ntl.max(ntl.cast(f32(x) != 0, ntl.int32), 0)
    count = ntl.sum(is_used, 0)
    first = sums.offsets(0) * config.split_size
    listed = lists.source.data_ptr() + first
    # Each program of a split writes the same list before it reads it, so none waits for another.
    ntl.store(
        listed + ntl.cumsum(is_used, 0) - 1, first + ntl.arange(0, config.split_size), is_used > 0
    )
    ntl.debug_barrier()
    if config.launches_sum:
        ntl.extra.cuda.gdc_launch_dependents()

    acc = ntl.zeros((config.block_m, config.block_n), ntl.float32)
    inputs, weights = _gathered(config, sums, x, weight, listed, 0, count)
    for start in range(config.block_k, count + config.block_k, config.block_k):
        # A step ahead, or the assembler would wait for each row before it asks for the next.
        next_inputs, next_weights = _gathered(config, sums, x, weight, listed, start, count)
        if config.block_m == 1:
            acc += ntl.sum(ntl.trans(f32(inputs)) * f32(weights), 0)[None, :]
        else:
            acc = dot(rounded(inputs, weight), weights, acc, config.tf32)
        inputs = next_inputs
        weights = next_weights
    sums = acc


KERNEL = Kernel(
    "skip_zeros", arrangement, application, sums="splits m n", x="m k", weight="k n", lists="slots"
)


@dataclass(frozen=True, kw_only=True)
class AddSplitsConfig(OutputConfig):
    splits: int


def add_arrangement(config: AddSplitsConfig, tensors: Operands) -> Operands:
    sums = tiled(tensors.pop("sums"), config.splits, config.block_m, config.block_n).squeeze(0)
    return arrange_output(config, tensors) | {"sums": sums}


def add_application(config, y, sums) -> None:
    pdl_wait(config)
    load_operands(config.epilogue)
    y = apply_epilogue(config.epilogue, ntl.sum(sums, 0))


ADD_KERNEL = Kernel("add_splits", add_arrangement, add_application, y="m n", sums="splits m n")


def steps(gpu: DeviceInfo, call: Gemm[Tensor], y: Tensor) -> Steps:
    """`call` has one dense projection and no prologue."""
    (m, k), n, (projection,) = call.x.shape, y.shape[1], call.projections
    weight = projection.weight.operands[0].T
    split_size = power_of_two(triton.cdiv(k, _MAX_SPLITS), least=_MIN_SPLIT)
    sums = y.new_empty((triton.cdiv(k, split_size), m, n), dtype=torch.float32)
    lists = y.new_empty(len(sums) * split_size, dtype=torch.int32)
    block_n = power_of_two(n, MIN_DOT, most=_WARP_BYTES // weight.itemsize)
    config = SkipConfig(
        block_m=1 if m == 1 else MIN_DOT,
        block_n=block_n,
        block_k=MIN_DOT,
        split_size=split_size,
        # For one row each thread keeps to its own columns, so no step waits at a barrier.
        num_warps=1 if m == 1 else 4,
        pdl=gpu.has_pdl and call.preload_weights,
        launches_sum=gpu.has_pdl,
        tf32=gpu.tf32 and weight.dtype == torch.float32,
    )
    binding = Binding()
    adding = AddSplitsConfig(
        block_m=1,
        block_n=gpu.coarsened(32, 256),
        splits=power_of_two(len(sums)),
        pdl=gpu.has_pdl,
        epilogue=binding.epilogue(projection.epilogue, n),
    )
    return [
        KERNEL(gpu.tuned("skip_zeros", config), sums=sums, x=call.x, weight=weight, lists=lists),
        ADD_KERNEL(adding, binding.tensors, y=y, sums=sums),
    ]
