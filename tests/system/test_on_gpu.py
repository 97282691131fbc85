"""What only a GPU has: graphs, streams, a second device, TF32, and libraries that are faster."""

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, check, preloading
from numerics import assert_within_promise, in_float64, randn
from spellings import ATTENTIONS, RMS_NORMS

import ntcompile

pytestmark = pytest.mark.gpu
BF16 = {"dtype": torch.bfloat16}
norm = RMS_NORMS["llama"]


def counted(a, b):
    y = (a @ b).relu()
    return y, y.count_nonzero(0)


@pytest.mark.parametrize("size", [100, 2048])
def test_counts_do_not_add_up_over_replays(size):
    backend = Compiled(inductor=True)
    compiled = torch.compile(counted, backend=backend, mode="reduce-overhead")
    for _ in range(5):
        a, b = (randn(*shape, **BF16).round() for shape in ((size, 64), (64, size)))
        torch.testing.assert_close(compiled(a, b), counted(a, b), rtol=0, atol=0)
    assert backend.report.fused == {"matmul_nnz": 1}


def test_side_stream():
    backend = Compiled(inductor=True)
    compiled, x, w = torch.compile(norm, backend=backend), randn(4, 64), randn(64)
    expected = compiled(x, w)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        actual = compiled(late.copy_(x), w)
    torch.cuda.synchronize()
    assert torch.equal(actual, expected) and backend.report.fused == {"rms_norm": 1}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_device_that_is_not_current():
    inputs = randn(4, 64).to("cuda:1"), randn(64).to("cuda:1")
    check(norm, *inputs, fused={"rms_norm": 1}, inductor=True)


def test_cpu_tensor_in_a_graphed_function():
    def mixed(x, w, elsewhere):
        return norm(x, w), norm(elsewhere, elsewhere[0])

    backend = Compiled(inductor=True)
    compiled = torch.compile(mixed, backend=backend, mode="reduce-overhead")
    for _ in range(3):
        inputs = randn(4, 64), randn(64), torch.randn(4, 64)
        torch.testing.assert_close(compiled(*inputs), mixed(*inputs))
    assert backend.report.fused == {"rms_norm": 1}


def test_float32_products_obey_the_precision_setting():
    a, b = randn(128, 256), randn(256, 128)
    errors, exact = {}, (a.double() @ b.double()).relu()
    try:
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            backend = Compiled(inductor=True)
            product, _ = torch.compile(counted, backend=backend)(a, b)
            assert backend.report.fused == {"matmul_nnz": 1}
            errors[precision] = (product - exact).abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert errors["highest"] < 1e-4 < errors["high"] < 0.1


def test_a_slower_class_of_calls_is_left_unless_forced():
    inputs = [randn(1, 2, 512, 128, **BF16) for _ in range(3)]
    report = ntcompile.explain(ATTENTIONS["sdpa_causal"])(*inputs)
    assert not report.fused and "faster" in report.declined[0].reason
    check(ATTENTIONS["sdpa_causal"], *inputs, fused={"attention": 1})


@pytest.mark.parametrize("shape", [(2, 4100, 128), (2, 4100, 64), (72, 1000, 256)], ids=str)
def test_long_sweeps(shape):
    inputs = [randn(1, *shape, **BF16) for _ in range(3)]
    check(ATTENTIONS["sdpa_causal"], *inputs, fused={"attention": 1})


@pytest.mark.parametrize("rows", [1, 3, 32])
@torch.no_grad()
def test_weights_written_just_before_a_call_are_seen(rows):
    def mlp(x, w, gate, up, down):
        for _ in range(3):
            normed = norm(x, w)
            x = x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
        return x

    shapes = (4864, 2048), (4864, 2048), (2048, 4864)
    # Only a static input, such as a parameter, is ever loaded early.
    weights = [torch.nn.Parameter(torch.zeros(shape, device="cuda", **BF16)) for shape in shapes]
    inputs = randn(rows, 2048, **BF16), randn(2048, **BF16), *weights
    compiled = torch.compile(mlp, backend="ntops")
    assert preloading(compiled, *inputs) == [False, *[True] * 5]
    for _ in range(5):
        torch.cuda._sleep(50_000_000)  # The writes and the call then run back to back.
        for weight in weights:
            weight.normal_(std=0.02)
        hurried = compiled(*inputs)
        torch.cuda.synchronize()
        assert torch.equal(hurried, compiled(*inputs))
    exact = mlp(*map(in_float64, inputs))
    assert_within_promise(hurried, mlp(*inputs), exact)


@pytest.mark.parametrize("width", [1500, 2048, 3000, 4096, 4500])
@torch.no_grad()
def test_one_row_with_weights_too_large_for_the_registers(width):
    def products(x, w, first, second, third):
        normed = norm(x, w)
        gated = F.silu(F.linear(normed, first)) * F.linear(normed, second)
        return F.linear(x, first), F.linear(norm(gated[:, :width], w), third), gated

    weights = (randn(7001, width, **BF16) * width**-0.5 for _ in range(3))
    backend = check(products, randn(1, width, **BF16), randn(width, **BF16), *weights)
    assert backend.calls["ntcompile.gemm"] == 3


@pytest.mark.parametrize(("m", "n"), [(16, 8200), (250, 1000), (1000, 1000), (1000, 4000)])
def test_counts_with_each_size_of_tile(m, n):
    a, b = (randn(*shape, **BF16).round() for shape in ((m, 520), (520, n)))
    backend = Compiled(inductor=True)
    actual = torch.compile(counted, backend=backend)(a, b)
    torch.testing.assert_close(actual, counted(a, b), rtol=0, atol=0)
    assert backend.report.fused == {"matmul_nnz": 1}


def test_kernels_are_named_in_the_profiler():
    compiled, inputs = torch.compile(norm, backend="ntops"), (randn(4, 64), randn(64))
    compiled(*inputs)
    with torch.profiler.profile() as profile:
        compiled(*inputs)
        torch.cuda.synchronize()
    assert "ntops_rms_norm" in {event.name for event in profile.events()}
