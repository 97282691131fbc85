"""A recurrence over many tokens, as matmuls on chunks of them.

Within a chunk, let g[i] be the product of the decays up to token i, and S the state before it.
Token i would write r[i] under its key if it were the only one, and in fact writes u[i]:

    r[i] = write[i] v[i] - erase[i] g[i-1] k[i] S
    u[i] = r[i] - erase[i] sum(g[i-1] / g[j] (k[i] . k[j]) u[j], j < i)
    output[i] = read[i] (g[i] q[i] S + sum(g[i] / g[j] (q[i] . k[j]) u[j], j <= i)) + skip[i] v[i]
    next S = g[last] S + sum(g[last] / g[j] outer(k[j], u[j]))

`prepare.py` does what needs no S, for all chunks at once. It inverts the triangular system for u,
and so gets the matrices that lead from r to the outputs and to the next S. `carry.py` then carries
S from chunk to chunk. Where keys are alike the sums over u cancel, so u itself is never rounded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from ntcompile.lowerings.arranging import MIN_DOT, power_of_two
from ntcompile.lowerings.binding import Binding
from ntcompile.lowerings.recurrent import carry, prepare
from ntcompile.lowerings.recurrent.gates import bind_gates
from ntcompile.lowerings.recurrent.norm import gated_norm
from ntcompile.lowerings.recurrent.states import bind_matrices, stashing
from ntcompile.ops.recurrent.recurrence import Recurrence
from ntcompile.runtime import DeviceInfo, Steps


def _is_bfloat16(call: Recurrence[Tensor]) -> bool:
    return call.query.dtype == call.key.dtype == torch.bfloat16


def _shared_fields(call: Recurrence[Tensor], chunk: int) -> dict[str, Any]:
    is_bfloat16 = _is_bfloat16(call)
    is_rounded = call.is_rounded and call.value.dtype == torch.bfloat16

    def pieces(result: torch.dtype | None) -> int:
        is_coarse = is_rounded or result in (None, torch.bfloat16)
        return 1 if is_coarse or not is_bfloat16 else 3

    output_pieces = pieces(call.dtype)
    state_pieces = max(pieces(call.state_dtype), output_pieces)
    has_inverse = call.gates.erase is not None and (state_pieces > 1 or not is_bfloat16)
    return {
        "chunk": chunk,
        "key_block": power_of_two(call.key.shape[3], least=MIN_DOT),
        "is_bfloat16": is_bfloat16,
        "output_pieces": output_pieces,
        "state_pieces": state_pieces,
        "matrices": output_pieces + state_pieces * has_inverse,
    }


def _schedules(gpu: DeviceInfo, call: Recurrence[Tensor]) -> dict[int, Sequence[int]]:
    """The lengths of a chunk, each with its counts of stages, by falling use of shared memory."""
    if not _is_bfloat16(call):
        return {32: (1,)}
    # ptxas 12.8 loses some of wgmma's many descriptors in a long chunk that is not pipelined.
    return {64: (3, 2), 32: (3, 2)} if gpu.has_wgmma else {64: (3, 2, 1)}


def chunk_by_chunk(
    gpu: DeviceInfo, call: Recurrence[Tensor], outputs: list[Tensor]
) -> Iterator[Steps]:
    """Nothing, if a decay may be negative."""
    for chunk, stage_counts in _schedules(gpu, call).items():
        yield from _in_chunks(gpu, call, outputs, chunk, stage_counts)


def _in_chunks(
    gpu: DeviceInfo,
    call: Recurrence[Tensor],
    outputs: list[Tensor],
    chunk: int,
    stage_counts: Sequence[int],
) -> Iterator[Steps]:
    gates = bind_gates(gate_binding := Binding(), call)
    if (log_decay := gates.decay.logarithm()) is None:
        return
    (batch, tokens, heads, value_size), fields = call.value.shape, _shared_fields(call, chunk)
    is_bfloat16 = fields["is_bfloat16"]
    grid = batch, heads, triton.cdiv(tokens, chunk)
    factors = call.value.new_empty((*grid, prepare.FACTORS, chunk), dtype=torch.float32)
    piece_dtype = torch.bfloat16 if is_bfloat16 else torch.float32
    matrices = call.value.new_empty((*grid, fields["matrices"], chunk, chunk), dtype=piece_dtype)
    operands = {
        name: x.transpose(1, 2)[:, :, None].expand(-1, -1, heads // x.shape[2], -1, -1)
        for name, x in (("query", call.query), ("key", call.key))
    }
    preparing = prepare.PrepareConfig(
        **fields,
        gates=replace(gates, decay=log_decay),
    )
    scratch = {"factors": factors, "matrices": matrices}
    if gates.erase is not None and is_bfloat16 and fields["output_pieces"] == 1:
        scratch["carriers"] = matrices.new_empty((*grid, 1, fields["key_block"], chunk))
    first = prepare.KERNEL(
        gpu.tuned("prepare", preparing), gate_binding.tensors, **scratch, **operands
    )

    state = bind_matrices(binding := Binding(), call, outputs)
    before = [first, *stashing(gpu, binding, state)]
    unnormed, after = outputs[0], []
    if call.norm is not None:
        dtype = call.value.dtype if call.is_rounded else call.dtype
        unnormed = torch.empty_like(outputs[0], dtype=dtype)
        after.append(gated_norm(gpu, call.norm, unnormed, outputs[0]))
    operands |= {"output": unnormed.transpose(1, 2), "value": call.value.transpose(1, 2)}
    operands |= {name: tensor.flatten(2, 3) for name, tensor in scratch.items()}
    config = carry.CarryConfig(
        **fields,
        block_v=gpu.coarsened(power_of_two(value_size, MIN_DOT, 32), power_of_two(value_size)),
        state=state,
        erases=gates.erase is not None,
        skips=gates.skip is not None,
    )
    configs = {"carry": config}
    if config.state_pieces > config.output_pieces:
        configs["early"] = replace(config, state_pieces=1, is_early=True)
        operands["midway"] = factors.new_empty((batch, heads, call.key.shape[3], value_size))
    for stages in stage_counts:
        staged = (gpu.tuned(n, replace(c, num_stages=stages)) for n, c in reversed(configs.items()))
        yield [*before, *(carry.KERNEL(c, binding.tensors, **operands) for c in staged), *after]
