import dataclasses

import pytest
import torch
from kernel_cases import CASES
from numerics import DEVICE, DTYPES, assert_within_promise, in_float64

import ntcompile.lowerings  # noqa: F401
from ntcompile.ops import MatmulNnz

SAMPLED_BACKWARDS = ("everything", "window", "one_query")
SAMPLED_PREFILLS = ("plain", "window", "bool", "minimum", "head_80", "nan_rows", "everything")
SLOW_PRODUCTS = ("large", "large_training", "nibbles_9")
SAMPLED_PACKED = ("int4_64_40", "int4_32_5", "nvfp4_2", "rounded_2", "nested")

# The promise is for tensors so large that eager's error is not tiny by chance. These are stacked.
SMALL_OUTPUTS = "gemm-gated_1", "gemm_with_router-one_row", "normed_attention-joint"


def results(call, method, **options):
    """The outputs and the mutated operands of a run on copies."""
    call = dataclasses.replace(call, **{name: getattr(call, name).clone() for name in call.mutates})
    return getattr(call, method)(**options) + [getattr(call, name) for name in call.mutates]


def is_slow(case):
    """The interpreter takes seconds over each case with many rows."""
    op, _, variant = case.partition("-")
    if op in ("attention", "paged_prompt") and variant.startswith("long"):
        return True
    if op == "attention" and variant.endswith("_130"):
        return variant.removesuffix("_130") not in SAMPLED_PREFILLS
    if op in ("latent_attention", "wide_attention"):
        return variant in ("many_heads", "chunk", "widest_prompt")
    if op.startswith("packed"):
        return variant not in SAMPLED_PACKED
    if op == "attention_backward":
        return variant not in SAMPLED_BACKWARDS
    if op == "recurrence":
        return variant.endswith("_keys")
    if op == "gemm":
        return variant.endswith("_rounds") and variant != "words_rounds"
    return op in ("matmul_nnz", "experts") and variant in SLOW_PRODUCTS


def pytest_generate_tests(metafunc):
    """The interpreter is slow at products, so there their cases take the dtypes in turn."""
    everything = DEVICE == "cuda" or metafunc.config.getoption("exhaustive")
    settings = [
        pytest.param(case, dtype, marks=[pytest.mark.slow] * is_slow(case))
        for index, case in enumerate(CASES)
        for dtype in DTYPES
        if everything
        or not any(word in case for word in ("attention", "gemm", "matmul", "experts"))
        or dtype == DTYPES[(index + index // len(DTYPES)) % len(DTYPES)]
    ]
    metafunc.parametrize(("case", "dtype"), settings, ids=str)


def ours_eager_and_exact(call, dtype):
    actual = results(call, "run", force=True)
    exact = results(call.map(in_float64), "reference")
    # Eager rounds the operands and the result of each product to the model's dtype.
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        eager = results(call, "reference")
    if isinstance(call, MatmulNnz):
        eager[1 : 1 + len(call.counts)] = (count.reference(actual[0]) for count in call.counts)

    assert len(actual) == len(exact)
    for output, layout in zip(actual, call.allocate()):
        assert (output.dtype, output.stride()) == (layout.dtype, layout.stride())
    return [(ours, own.to(ours.dtype), true) for ours, own, true in zip(actual, eager, exact)]


def test_kernel_keeps_the_error_promise(case, dtype):
    count = 8 if case in SMALL_OUTPUTS and (DEVICE, dtype) == ("cuda", torch.float32) else 1
    draws = [ours_eager_and_exact(CASES[case](dtype), dtype) for _ in range(count)]
    for output in zip(*draws):
        assert_within_promise(*map(torch.stack, zip(*output)))
