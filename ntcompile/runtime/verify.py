"""Compare a kernel's results with its op's reference, on the call's real inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntcompile.errors import VerificationError
from ntcompile.ops import MatmulNnz, Op
from ntcompile.runtime.device import tf32_allowed

# A kernel may round its operands and partial results to the dtypes that the model uses.
_ROUNDINGS = 4
_TF32_EPS = 2.0**-10


def run_verified(call: Op[Tensor], run: Callable[[], list[Tensor]], source: str) -> list[Tensor]:
    """Run the kernel once. The references write to copies, so a mutation is applied once."""
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        exact = _reference(call.map(lambda t: t.double() if t.is_floating_point() else t))
        plain = _reference(call.map(lambda t: t))
    outputs = run()
    results = outputs + [getattr(call, name) for name in call.mutates]
    if isinstance(call, MatmulNnz):  # Counts are exact for the values that the kernel returned.
        for index, count in enumerate(call.counts, 1):
            exact[index] = plain[index] = count.reference(outputs[0])
    eps = _coarsest_eps(results + call.operands)
    for index, compared in enumerate(zip(results, plain, exact, strict=True)):
        if mismatch := _mismatch(*compared, eps):
            shapes = call.map(lambda t: f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}")
            raise VerificationError(
                f"ntcompile::{call.name} disagrees with its reference at {source}\n"
                f"  output {index}, shape {list(results[index].shape)}: {mismatch}\n"
                f"  call: {shapes}"
            )
    return outputs


def _reference(call: Any) -> list[Tensor]:
    for name in call.mutates:
        setattr(call, name, getattr(call, name).clone())
    return call.reference() + [getattr(call, name) for name in call.mutates]


def _coarsest_eps(tensors: list[Tensor]) -> float:
    # fp8 operands are read exactly.
    rounded = (t.dtype for t in tensors if t.is_floating_point() and t.itemsize > 1)
    eps = max((torch.finfo(dtype).eps for dtype in rounded), default=0.0)
    uses_tf32 = tensors[0].is_cuda and tf32_allowed()
    return max(eps, _TF32_EPS) if uses_tf32 else eps


def _mismatch(result: Tensor, plain: Tensor, exact: Tensor, eps: float) -> str | None:
    if not result.is_floating_point():
        wrong = int((result != exact).sum())
        return f"{wrong} of {result.numel()} integers differ" if wrong else None
    plain = plain.to(result.dtype)
    finite = plain.isfinite() & exact.isfinite()
    if not result[~finite].isclose(plain[~finite], equal_nan=True).all():
        return "its infinities or NaNs differ"
    if not finite.any():
        return None
    result, plain, exact = result[finite], plain[finite], exact[finite].double()
    error = float((result - exact).abs().max())
    allowed = float(2 * (plain - exact).abs().max() + _ROUNDINGS * eps * exact.abs().max())
    return None if error <= allowed else f"largest error {error:.3g}, allowed {allowed:.3g}"
