"""Calls for the sums around a norm, for routers with a bias or groups, and for shared experts."""

import math
from dataclasses import replace

import torch
from kernel_cases import cases, experts, gemm, rms_norm, route, routed_experts
from numerics import DEVICE, randn

from ntcompile.ops import Norm
from ntcompile.ops.experts import ExpertGroups, SharedExpert
from ntcompile.ops.gemm.epilogues import Activate, Add, SigmoidGate, Tanh
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.prologues import Prologue
from ntcompile.ops.gemm.weights import Dense
from ntcompile.ops.norm import Scale


def steps_around_a_norm(names, x):
    """These fields of a `Normalize`."""

    def norm(**options):
        return Norm(weight=randn(x.shape[-1], dtype=x.dtype), eps=1e-3, dtype=x.dtype, **options)

    fields = {
        "first": norm(offset=1.0),
        "residual_norm": norm(),
        "scale": Scale(element=randn(1, dtype=x.dtype) + 3),
        "last_scale": Scale(0.7),
        "siblings": (norm(scale=Scale(0.3)), replace(norm(), weight=None, dtype=torch.float32)),
        **{name: randn(*x.shape, dtype=x.dtype) for name in ("residual", "addend")},
    }
    return {name: fields[name] for name in names.split()}


_STEPS = {
    "scaled": "residual scale",
    "siblings": "first residual scale siblings",
    "addend": "addend last_scale",
}


@cases(
    **{name: {"names": names} for name, names in _STEPS.items()},
    everything={"names": "first residual residual_norm scale siblings addend last_scale"},
)
def norm_with_steps(dtype, names):
    call = rms_norm(dtype, layout="transposed")
    return replace(call, **steps_around_a_norm(names, call.x))


@cases(
    **{f"{n}_{rows}": {"names": s, "rows": rows} for n, s in _STEPS.items() for rows in (1, 2, 5)},
    shared_siblings={"names": _STEPS["siblings"], "rows": 2, "shared": True},
    shared_addend={"names": "addend", "rows": 1, "shared": True},
    centred_addend={"names": "addend", "rows": 2, "shared": True, "norm": "layer"},
    int8_addend={"names": "addend", "rows": 1, "shared": True, "codes": "int8"},
    nibbles_siblings={"names": _STEPS["siblings"], "rows": 1, "codes": "nibbles"},
)
def gemm_after_steps(dtype, names, shared=False, **options):
    call = gemm(dtype, offset=0.0, **options)
    steps = steps_around_a_norm(names, call.x)
    return replace(call, prologue=Prologue(norm=call.prologue.norm, is_shared=shared, **steps))


@cases(one_row={"rows": 1}, two_rows={"rows": 2})
def gemm_with_router(dtype, rows):
    call = gemm(dtype, rows, gate=(Activate("silu"),), offset=0.0, shared=True)
    router, gate = (randn(n, call.x.shape[1], scale=0.03) for n in (12, 1))
    others = Projection(Dense(router), (Tanh(),)), Projection(Dense(gate.to(dtype)))
    dtypes = {"dtypes": (dtype, torch.float32, dtype), "dot_dtype": torch.float32}
    return replace(call, projections=call.projections + others, **dtypes)


@cases(few_rows={"rows": 5}, most_rows={"rows": 32})
def gemm_in_float32(dtype, rows):
    call = gemm(dtype, rows, columns=(24,), width=2688)
    return replace(call, dtype=torch.float32)


def shared_expert(dtype, tokens, width, inner=328):
    steps = Add(randn(width, dtype=dtype)), SigmoidGate(randn(tokens, 1, dtype=dtype, scale=3))
    down = Projection(Dense(randn(width, inner, dtype=dtype, scale=inner**-0.5)), steps)
    return SharedExpert(randn(tokens, inner, dtype=dtype), down)


@cases(one_token={"tokens": 1}, two_tokens={"tokens": 2}, nibbles={"tokens": 1, "codes": "nibbles"})
def shared_experts(dtype, tokens, **options):
    call = experts(dtype, tokens, residual=True, **options)
    return replace(call, shared=shared_expert(dtype, tokens, call.x.shape[1]))


def _by_expert(count, dtype):
    """The biases are so far from each other that no rounding decides."""
    bias = torch.randperm(count, device=DEVICE) / 8
    return {"bias": bias, "expert_scales": randn(count, dtype=dtype), "scale": 2.5}


@cases(
    bias={"biased": True, "after": "sum", "eps": 0.5},
    least_sum={"before": "softmax", "after": "sum", "min_sum": 0.9},
    groups={"biased": True, "groups": ExpertGroups(3, 2, 2, -math.inf)},
    odd_groups={"groups": ExpertGroups(4, 1, 1, 0.0), "masks_scores": True},
)
def route_by_keys(dtype, biased=False, **options):
    return route(dtype, **options, **_by_expert(12, dtype) if biased else {})


@cases(one_token={"tokens": 1}, groups={"tokens": 2, "groups": ExpertGroups(3, 2, 2, -math.inf)})
def routed_shared_experts(dtype, tokens, **options):
    call = routed_experts(dtype, tokens, after="sum", eps=9.0, **options, **_by_expert(6, dtype))
    shared = shared_expert(dtype, tokens, call.experts.x.shape[1])
    return replace(call, experts=replace(call.experts, shared=shared))
