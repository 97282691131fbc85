import pytest
import torch
import torch.nn.functional as F
from compiled import check, wide
from numerics import DEVICE, randn
from spellings import RMS_NORMS

ONE = {"rms_norm": 1}
norm = RMS_NORMS["llama"]


def factor(x, dim=-1, eps=1e-3):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("spelling", RMS_NORMS)
def test_spelling(spelling, dtype, dynamic):
    inputs = randn(3, 5, 24, dtype=dtype), randn(24, dtype=dtype)
    gone = ("aten.mean", "aten.sum", "aten.rsqrt", "aten.mul")
    check(RMS_NORMS[spelling], *inputs, fused=ONE, gone=gone, dynamic=dynamic)


def test_residual_sum_comes_from_the_same_launch():
    def block(x, residual, w):
        total = x + residual
        early = total.sin()
        return early, total, norm(total, w.cos())

    check(block, randn(4, 24), randn(4, 24), randn(24), fused=ONE, gone=["aten.add"])


def test_weight_that_depends_on_the_residual_sum():
    def block(x, residual):
        total = x + residual
        return norm(total, total.sum(0))

    check(block, randn(4, 24), randn(4, 24), fused=ONE)


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_norm_keeps_its_own_eps(dynamic):
    small, large = (torch.nn.RMSNorm(24, eps, elementwise_affine=False) for eps in (1e-6, 0.1))
    x = randn(4, 24, scale=1e-3)
    check(lambda x: (small(x), large(x)), x, fused={"rms_norm": 2}, dynamic=dynamic)


def test_an_eps_that_changes_is_followed():
    def scaled(x, eps):
        return x * factor(x, eps=eps)

    compiled, x = torch.compile(scaled, backend="ntops", dynamic=True), randn(4, 24, scale=0.1)
    for eps in (1e-6, 0.1, 0.5, 1e-6):
        torch.testing.assert_close(compiled(x, eps), scaled(x, eps))


def test_transposed_heads():
    check(lambda x, w: norm(x.transpose(1, 2), w), randn(2, 5, 3, 16), randn(16), fused=ONE)


def test_float32_zeros_under_one_plus_weight():
    weight = torch.zeros(24, device=DEVICE)
    check(RMS_NORMS["gemma"], randn(4, 24, dtype=torch.bfloat16), weight, fused=ONE)


def test_float32_weight_widens_the_result():
    check(norm, randn(4, 24, dtype=torch.bfloat16), randn(24), fused=ONE)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, y: x * factor(x, dim=0), "last dimension"),
        (lambda x, y: y * factor(x), "another tensor"),
        (lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-3), "line up"),
        (lambda x, y: x * torch.rsqrt(x.pow(2).sum(-1, True) + 1e-3), "not averaged"),
        (lambda x, y: (x * (r := factor(x)), r), "used elsewhere"),
        (lambda x, y: x * torch.rsqrt((x * y).abs().mean(-1, True) + 1e-3), None),
        (lambda x, y: x / (x.pow(2).mean(-1, True).sqrt() + 1e-1), "another tensor"),
        (lambda x, y: F.normalize(x, dim=-1), None),
    ],
)
def test_look_alike(function, reason):
    check(function, randn(8, 8), randn(8, 8), fused={}, declined=reason)


def test_weight_for_each_row_stays_outside():
    check(lambda x, w: x * factor(x) * w, randn(8, 8), randn(8, 1), fused=ONE)


def test_mutation_between_the_mean_and_the_scaling():
    def mutating(x):
        before = factor(x)
        x.add_(1)
        return x * before

    check(mutating, randn(4, 24), fused={}, inductor=True)


def test_float64_is_declined():
    check(lambda x: wide(x) * factor(x), randn(4, 8).double(), fused={}, declined="float64")


def test_no_rows():
    check(norm, randn(0, 24), randn(24), fused={})


def test_gradient_shared_with_a_residual_branch():
    def block(x, residual, w):
        total = x + residual
        return total + norm(total, w)

    inputs = (tensor.requires_grad_() for tensor in (randn(4, 24), randn(4, 24), randn(24)))
    check(block, *inputs, fused=ONE, inductor=True)
