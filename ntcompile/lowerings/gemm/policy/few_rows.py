"""The config of the matmul for few rows: a row of a table, fitted to the call."""

from __future__ import annotations

from typing import Any

import torch
import triton
from torch import Tensor
from triton.language import TRITON_MAX_TENSOR_NUMEL

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.lowerings.gemm.kernels.slices import FewRowsConfig
from ntcompile.lowerings.gemm.weight_tiles import coarsened, weight_fields
from ntcompile.lowerings.tiles import columns_per_thread, look_up
from ntcompile.ops import Gemm
from ntcompile.ops.gemm.gemm import FEW_ROWS
from ntcompile.ops.gemm.quantised import DOT_COLUMNS
from ntcompile.ops.gemm.weights import Dense
from ntcompile.runtime import DeviceInfo

# Up to this many rows each multiply the weights element by element, with their prologue inside.
MAX_SEPARATE_ROWS = 2
# The bytes of weights that one SM can hold in registers while it waits for its input.
_RESIDENT_BYTES = 150 << 10
_MAX_ROUTER_OUTPUTS = 1024
# The registers of an SM, and those that a thread needs for x and for two rounds' codes.
_SM_REGISTERS, _ROUND_REGISTERS = 1 << 16, 128


def _is_resident(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    size = sum(weight.operands[0].nbytes for weight in call.weights)
    return size <= _RESIDENT_BYTES * gpu.num_sms


def _folds_norm(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    """Whether the tensor cores' programs take a plain RMSNorm in. Its weight then goes on x before
    its factor does, for which float16 lacks the range.
    """
    prologue, (rows, width) = call.prologue, call.x.shape
    if prologue is None or not prologue.has_only_a_weight or call.rounding or call.has_adapter:
        return False
    is_dense = all(type(weight) is Dense and not weight.is_transposed for weight in call.weights)
    if not (is_dense and call.x.dtype == call.compute_dtype == torch.bfloat16):
        return False
    outputs_per_sm = sum(weight.shape[0] for weight in call.weights) / gpu.num_sms
    if len(call.weights) > len(call.projections):  # The work on x serves two weights.
        return rows <= 8 or (rows <= 16 and outputs_per_sm <= 256)
    return rows <= 8 and width <= 1024 and outputs_per_sm <= 64


def repeats_prologue(gpu: DeviceInfo, call: Gemm[Tensor]) -> bool:
    """Whether repeating it in every program is faster than giving it a launch of its own.

    One with a sum reads four rows, which is as much as a program reads of a plain weight.
    """
    prologue, rows = call.prologue, len(call.x)
    has_sum = prologue and (prologue.residual is not None or prologue.addend is not None)
    if has_sum and not any(weight.is_quantised or weight.is_transposed for weight in call.weights):
        return rows == 1 and _is_resident(gpu, call)
    return rows <= MAX_SEPARATE_ROWS or _folds_norm(gpu, call)


def is_widened_router(call: Gemm[Tensor]) -> bool:
    """Whether it is a narrow matmul of several rows, which the graph widens from 16 bits.

    The products are exact in float32, so the tensor cores can take the operands as they are stored.
    """
    is_stored_alike = all(type(w) is Dense and w.matrix.dtype == call.x.dtype for w in call.weights)
    is_widened = is_stored_alike and call.x.itemsize < call.compute_dtype.itemsize
    is_narrow = sum(weight.shape[0] for weight in call.weights) <= _MAX_ROUTER_OUTPUTS
    return is_widened and is_narrow and len(call.x) > MAX_SEPARATE_ROWS


def _facts(gpu: DeviceInfo, call: Gemm[Tensor]) -> dict[str, Any]:
    gated = len(call.weights) > len(call.projections)
    return {
        "rows": len(call.x),
        "outputs": sum(weight.shape[0] for weight in call.weights),
        "gated": gated,
        "normed": call.prologue is not None,
        "busy": len(call.x) > 1 or (gated and call.has_adapter),
        "lone": len(call.x) == len(call.weights) == 1 and call.prologue is None,
        "resident": _is_resident(gpu, call),
        "float32": call.compute_dtype == torch.float32,
    }


def _scales_sums(call: Gemm[Tensor], on_tensor_cores: bool) -> bool:
    can = all(weight.scales_sums(on_tensor_cores) for weight in call.weights)
    return can and call.compute_dtype != torch.float32


def _with_rounds(gpu: DeviceInfo, call: Gemm[Tensor], weight: Any, gated: bool) -> dict[str, Any]:
    """Each thread loads one piece of a row, and there are as many programs as the GPU holds."""
    width, per_load = call.x.shape[1], weight.columns_per_load
    block_k = power_of_two(width)
    block_n = 2 if gated and weight.group % 128 else 4  # Scales take registers too.
    if gpu.is_coarse:
        block_n = TRITON_MAX_TENSOR_NUMEL // block_k
    num_warps = block_k // (32 * per_load)
    # Wider codes are bound by memory, so they gain only where two weights share x.
    gains = 4 * width >= 3 * block_k if per_load > 16 else gated and width == block_k
    if not gains or call.has_adapter or not 1 <= num_warps <= 8:
        return {}
    tiles = sum(triton.cdiv(part.weight.shape[0], block_n) for part in call.projections)
    per_sm = 1 if gpu.is_coarse else _SM_REGISTERS // (_ROUND_REGISTERS * 32 * num_warps)
    if (rounds := triton.cdiv(tiles, per_sm * gpu.num_sms)) < 2:
        return {}
    shape = {"block_n": block_n, "block_k": block_k, "rounds": rounds}
    return shape | {"num_warps": num_warps, "registers": _ROUND_REGISTERS}


def _elementwise(gpu: DeviceInfo, call: Gemm[Tensor], facts: dict[str, Any]) -> dict[str, Any]:
    width = call.x.shape[1]
    weight = max(call.weights, key=lambda w: (w.is_quantised, w.min_block_k, w.shape[0]))
    if not weight.is_quantised:
        tiles = look_up(
            gpu, "DENSE_TRANSPOSED" if weight.is_transposed else "DENSE", weight, **facts
        )
        chunks = power_of_two(triton.cdiv(width, tiles["block_k"]), most=tiles.get("chunks", 1))
        return tiles | {"chunks": chunks}
    is_alike = len({weight.columns_per_load for weight in call.weights}) == 1
    # Two rows share their decoding.
    scales_sums = len(call.x) == 1 and is_alike and _scales_sums(call, on_tensor_cores=False)
    tiles = look_up(gpu, "SCALED_SUMS" if scales_sums else "DECODED", weight, **facts)
    if scales_sums:  # About four programs for each SM, at least.
        tiles["block_n"] = power_of_two(
            facts["outputs"] // (4 * gpu.num_sms) + 1, 2, tiles["block_n"]
        )
    per_thread = columns_per_thread(weight)
    tiles["block_k"] = power_of_two(width, max(weight.min_block_k, per_thread), tiles["block_k"])
    if scales_sums:
        tiles |= _with_rounds(gpu, call, weight, facts["gated"])
    return tiles | {
        "thread_columns": per_thread,
        "masks_x": facts["normed"],
        "scales_sums": scales_sums,
    }


def _on_tensor_cores(gpu: DeviceInfo, call: Gemm[Tensor], facts: dict[str, Any]) -> dict[str, Any]:
    weight = max(call.weights, key=lambda weight: weight.is_quantised)
    if gpu.has_wgmma and _scales_sums(call, on_tensor_cores=True):
        tiles = look_up(gpu, "SCALED_DOT", weight, **facts)
        return tiles | {"block_k": DOT_COLUMNS, "scales_sums": True}
    is_transposed = call.weights[0].is_transposed
    if weight.is_quantised:
        table = "DECODED_DOT"
    elif len(call.x) > FEW_ROWS:
        table = "TALL_DOT"
    else:
        table = "OTHER_DOT" if is_transposed or facts["float32"] else "DENSE_DOT"
    tiles = {"chunks": 1} | look_up(gpu, table, weight, **facts, transposed=is_transposed)
    if table in ("DENSE_DOT", "TALL_DOT"):
        each = triton.cdiv(call.x.shape[1], tiles["chunks"])
        tiles |= {"pdl": True, "block_k": power_of_two(each, most=tiles["block_k"])}
    if call.has_adapter:  # The adapter's next launch loads its weights early.
        tiles["signals_late"] = False
    tiles["sums_steps_apart"] = is_widened_router(call)
    if tiles["sums_steps_apart"] or (weight.is_quantised and facts["float32"]):
        tiles["block_k"] = 32  # The error of a step's sum grows with its length.
    tiles["block_k"] = max(tiles["block_k"], *(weight.min_block_k for weight in call.weights))
    itemsize = 1 if weight.is_quantised else weight.operands[0].itemsize
    column_bytes = tiles["block_n"] * (1 + facts["gated"]) * itemsize
    column_bytes += power_of_two(len(call.x), MIN_DOT) * call.x.itemsize
    fitting = gpu.shared_memory // (column_bytes * tiles["chunks"] * tiles["block_k"])
    return tiles | {"num_stages": max(min(tiles["num_stages"], fitting), 1)}


def choose_config(gpu: DeviceInfo, call: Gemm[Tensor], after_norm: bool = False) -> FewRowsConfig:
    """`after_norm` says that the launch before is the call's own prologue."""
    facts = _facts(gpu, call) | {"after_norm": after_norm}
    is_by_row = len(call.x) <= MAX_SEPARATE_ROWS
    tiles = (_elementwise if is_by_row else _on_tensor_cores)(gpu, call, facts)
    # Programs that start early land unevenly on the SMs, which a long matmul cannot afford.
    starts_early = bool(tiles.pop("pdl", is_by_row or facts["resident"]))
    dot_dtype = call.x.dtype if tiles.get("sums_steps_apart") else call.compute_dtype
    config = FewRowsConfig(
        block_m=1 if is_by_row else power_of_two(len(call.x), least=8),
        pdl=gpu.has_pdl and call.preload_weights and starts_early,
        **tiles,
        **weight_fields(gpu, call.weights[0], dot_dtype),
    )
    return gpu.tuned("gemm", coarsened(gpu, config, facts["outputs"]))
