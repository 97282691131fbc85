import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, check
from numerics import DEVICE
from spellings import COUNTS, PRODUCTS

ONE = {"matmul_nnz": 1}
GONE = ("aten.mm", "aten.addmm", "aten.sum", "aten.mean")


def integers(*shape, dtype=torch.float32):
    """Products of these are exact, so eager's counts are the right ones."""
    return torch.randint(-2, 3, shape).to(DEVICE, dtype)


def counted(product, count):
    return lambda a, b, bias: (y := PRODUCTS[product](a, b, bias), COUNTS[count](y))


def operands(dtype=torch.float32):
    return integers(65, 16, dtype=dtype), integers(16, 70, dtype=dtype), integers(70, dtype=dtype)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize(
    ("product", "count"),
    [*(("relu", count) for count in COUNTS), *((product, "not_equal") for product in PRODUCTS)],
)
def test_spelling(product, count, dtype, dynamic):
    check(counted(product, count), *operands(dtype), fused=ONE, gone=GONE, dynamic=dynamic)


def test_linear_of_three_dimensions():
    def layer(x, weight, bias):
        y = F.linear(x, weight, bias).relu().square()
        return y, (y > 0).sum((0, 1))

    check(layer, integers(3, 9, 16), integers(70, 16), integers(70), fused=ONE, gone=GONE)


def test_only_the_counts_are_used():
    check(lambda a, b, _: (a @ b).count_nonzero(0), *operands(), fused=ONE, gone=GONE)


def test_result_used_before_it_is_counted():
    def layer(a, b, bias):
        y = (a @ b + bias).relu()
        return y.sin(), y.count_nonzero(0)

    check(layer, *operands(), fused=ONE, inductor=True)


def test_rows_past_the_end_are_not_counted():
    a, b, bias = operands()
    check(counted("relu", "not_equal"), a * 0, b, bias.abs() + 1, fused=ONE)


@pytest.mark.parametrize("mode", [None, "max-autotune-no-cudagraphs"])
def test_first_call_counts_once(mode):
    compiled = torch.compile(lambda a, b: (a @ b).count_nonzero(0), backend="ntops", mode=mode)
    counts = compiled(torch.ones(130, 16, device=DEVICE), torch.ones(16, 70, device=DEVICE))
    assert counts.tolist() == [130] * 70


@pytest.mark.parametrize(
    ("count", "expected"),
    [("not_equal", [0, 2, 2]), ("positive", [0, 0, 2]), ("magnitude", [0, 0, 2])],
)
def test_counts_follow_the_rounded_values(count, expected):
    a = torch.ones(2, 16, device=DEVICE, dtype=torch.float16)
    b = torch.tensor([[1e-4, math.nan, 1.0]], device=DEVICE, dtype=torch.float16)
    b = F.pad(b, (0, 0, 0, 15))
    backend = Compiled()
    _, counts = torch.compile(counted("times_itself", count), backend=backend)(a, b, None)
    assert (counts.tolist(), backend.report.fused) == (expected, ONE)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda a, b, bias: (a @ b).count_nonzero(1), "down the columns"),
        (lambda a, b, bias: (a @ b).count_nonzero(), "down the columns"),
        (lambda a, b, bias: (a @ b > 1).sum(0), None),
        (lambda a, b, bias: (a @ b >= 0).sum(0), None),
        (lambda a, b, bias: (a @ b == 0).sum(0), None),
        (lambda a, b, bias: (a @ b).T.count_nonzero(0), None),
        (lambda a, b, bias: (a @ b).view(70, 65).count_nonzero(0), None),
        (lambda a, b, bias: (a @ b).clamp(min=1).count_nonzero(0), None),
        (lambda a, b, bias: (a @ b + a[:, :1]).count_nonzero(0), "one row"),
        (lambda a, b, bias: torch.addmm(bias, a, b, alpha=2).count_nonzero(0), "scaled"),
        (lambda a, b, bias: ((p := a @ b).relu().count_nonzero(0), p), "before its activation"),
    ],
)
def test_look_alike(function, reason):
    check(function, *operands(), fused={}, declined=reason)


@pytest.mark.parametrize("product", ["linear", "relu", "squared"])
def test_training_is_fused_and_differentiable(product):
    inputs = (tensor.requires_grad_() for tensor in operands())
    check(counted(product, "positive"), *inputs, fused=ONE, inductor=product == "squared")


def test_training_under_autocast():
    inputs = (tensor.requires_grad_() for tensor in operands())
    with torch.autocast(DEVICE, torch.bfloat16):
        check(counted("squared", "positive"), *inputs, fused=ONE)
