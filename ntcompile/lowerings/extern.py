"""Tell Inductor to call our ops as external kernels, and decide which may load weights early.

A product that does not preload is launched without PDL, so it begins only when all earlier work
has ended. It is a barrier: whatever is launched after it can meet no write from before the graph.
A later product may therefore preload the weights that the graph itself never writes or copies.
Only the final launch order shows this, since Inductor removes, moves and adds calls.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from ntcompile._compat.extern_calls import call_externally, is_never_written, layout_of, size_hints
from ntcompile.ops import OPS, GatheredGemm, Gemm, Op
from ntcompile.ops.gemm.gathered import GatheredLowRank
from ntcompile.ops.parts import leaves_of
from ntcompile.runtime import IMPLEMENTATIONS, LOWERINGS, ahead
from ntcompile.runtime.device import device_info


def _preloaded(call: Gemm[Any] | GatheredGemm[Any]) -> list[Any]:
    if isinstance(call, GatheredGemm):
        return [call.ids, *call.stacks]
    gathered = ((part.ids, part.right) for part in leaves_of(call.projections, GatheredLowRank))
    return leaves_of([*call.weights, *gathered])


def may_preload(call: Gemm[Any] | GatheredGemm[Any], launched: set[Hashable]) -> bool:
    return Gemm in launched and all(map(is_never_written, _preloaded(call)))


def _decide_preload(op: Any, arguments: Sequence[Any], launched: set[Hashable]) -> Sequence[Any]:
    call = op.from_arguments(arguments)
    call = dataclasses.replace(call, preload_weights=may_preload(call, launched))
    launched.add(op)
    return list(call.arguments().values())


def _announce(
    op: type[Op[Any]], arguments: Sequence[Any], options: dict[str, Any], earlier: dict[Any, Any]
) -> None:
    """So that its kernels are built while Inductor goes on."""
    call = op.from_arguments(arguments)
    if op in LOWERINGS and (device := call.operands[0].get_device()).type == "cuda":
        call = call.map(lambda operand: ahead.Layout(*layout_of(operand)))
        template = ahead.Template(call, device_info(device), options.get("force", False))
        ahead.expect(template, earlier, size_hints())


for _overload, _op in OPS.items():
    call_externally(
        _overload,
        f"ntcompile_{_op.name}",
        IMPLEMENTATIONS[_op].direct,
        observe=functools.partial(_announce, _op),
        revise=functools.partial(_decide_preload, _op) if _op in (Gemm, GatheredGemm) else None,
    )
