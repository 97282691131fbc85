"""Tell Inductor to call our ops as external kernels, and decide which may load weights early.

A product that does not preload is launched without PDL, so it begins only when all earlier work
has ended. It is a barrier: whatever is launched after it can meet no write from before the graph.
A later product may therefore preload the weights that the graph itself never writes or copies.
Only the final launch order shows this, since Inductor removes, moves and adds calls.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from ntcompile._compat.extern_calls import call_externally, is_never_written
from ntcompile.ops import OPS, Gemm
from ntcompile.runtime import IMPLEMENTATIONS


def may_preload(call: Gemm[Any], launched: set[Hashable]) -> bool:
    operands = (operand for weight in call.weights for operand in weight.operands)
    return Gemm in launched and all(map(is_never_written, operands))


def _decide_preload(arguments: Sequence[Any], launched: set[Hashable]) -> Sequence[Any]:
    call = Gemm.from_arguments(arguments)
    call = dataclasses.replace(call, preload_weights=may_preload(call, launched))
    launched.add(Gemm)
    return list(call.arguments().values())


for _overload, _op in OPS.items():
    _revise = _decide_preload if _op is Gemm else None
    call_externally(_overload, f"ntcompile_{_op.name}", IMPLEMENTATIONS[_op].direct, _revise)
