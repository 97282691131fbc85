import weakref

import pytest
import torch
from kernel_cases import CASES
from numerics import DEVICE, assert_within_promise, in_float64, randn

import ntcompile.lowerings  # noqa: F401
from ntcompile.ops import (
    OPS,
    Attention,
    GatedActivation,
    Gemm,
    MatmulNnz,
    Norm,
    Normalize,
    Rope,
    Sdpa,
    UserKernel,
)
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.weights import Dense
from ntcompile.runtime import Library
from ntcompile.runtime.plan import placeholder

ONE_OF_EACH = [
    "rms_norm-residual",
    "rms_norm_dynamic_eps-plain",
    "rms_norm_with_rstd-residual",
    "rms_norm_backward-summed",
    "layer_norm-residual",
    "sandwich_norm-plain",
    "gate-transposed",
    "rope-halves",
    "matmul_nnz-relu_squared",
    "gemm-qkv_5",
    "dequantize-nibbles",
    "round_input-fp8_rows",
    "experts-gated_1",
    "route-softmax",
    "routed_experts-tokens_1",
    "cross_entropy-summed",
    "block_mask-one_query",
    "attention-bool_3",
    "attention_backward-one_query",
    "cached_attention-normed",
    "shared_attention-step",
    "conv-first",
    "conv-step",
    "recurrence-delta_step",
    "recurrence-scan_chunks",
    "recurrence-delta_layer",
    "sample-small",
    "checksum-words",
    "gathered_normed",
]


def test_every_op_has_a_case():
    assert {type(CASES[case](torch.float16)) for case in ONE_OF_EACH} | {Sdpa, UserKernel} == {
        *OPS.values()
    }


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_opcheck(case):
    call = CASES[case](torch.float16)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(call.overload, tuple(call.arguments().values()), test_utils=checks)


def test_opcheck_of_the_differentiable_op():
    call = Sdpa(**{name: randn(1, 2, 5, 16).requires_grad_() for name in ("query", "key", "value")},
                upper=0, order=[0, 2, 1, 3])  # fmt: skip
    torch.library.opcheck(call.overload, tuple(call.arguments().values()))


def _rows_far_apart():
    """Only the three rows are ever touched, so the rest takes no memory on a CPU."""
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    return storage.as_strided((3, 64), (2**30, 1)).copy_(randn(3, 64))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: Normalize(x=x, norm=Norm(eps=1e-6, dtype=x.dtype), order=[0, 1]),
        lambda x: GatedActivation(gate=x, up=x, dtype=x.dtype, order=[0, 1]),
        lambda x: Rope(inputs=[x], cos=x, sin=x, dtype=x.dtype, orders=[0, 1]),
        lambda x: MatmulNnz(a=x, b=x.T),
        lambda x: Gemm(x=x, projections=(Projection(Dense(x)),), dtype=x.dtype),
        lambda x: Attention(
            **dict.fromkeys(("query", "key", "value"), x[None, None]), order=[0, 1, 2, 3]
        ),
    ],
    ids=["rms_norm", "gate", "rope", "matmul_nnz", "gemm", "attention"],
)
def test_offsets_past_int32(build):
    x = _rows_far_apart()
    actual, dense = build(x).run()[0], build(x.contiguous())
    eager = dense.reference()[0].to(actual.dtype)
    assert_within_promise(actual, eager, dense.map(in_float64).reference()[0])


def test_mismatched_sizes_are_an_error():
    with pytest.raises(ValueError, match="b has 9 for k, not 8"):
        MatmulNnz(a=randn(4, 8), b=randn(9, 4)).run()


def test_a_call_keeps_no_tensor_until_the_next_collection():
    x = randn(4, 64)
    alive, call = weakref.ref(x), Normalize(x=x, norm=Norm(eps=1e-6, dtype=x.dtype), order=[0, 1])
    run = Library("a test").load(call.map(placeholder))
    run([x])
    del x, call
    assert alive() is None
