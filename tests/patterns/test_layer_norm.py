import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, check, wide
from numerics import DEVICE, randn

from ntcompile.ops import Norm

ONE = {"layer_norm": 1}


def by_hand(x, w, b, variance=lambda x, centred: centred.pow(2).mean(-1, keepdim=True), dim=-1):
    centred = wide(x) - wide(x).mean(dim, keepdim=True)
    return (w * (centred / torch.sqrt(variance(wide(x), centred) + 1e-5)) + b).to(x.dtype)


SPELLINGS = {
    "functional": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "bare": lambda x, w, b: F.layer_norm(x, w.shape),
    "no_bias": lambda x, w, b: F.layer_norm(x, w.shape, w + 1),
    "by_hand": by_hand,
    "var": lambda *inputs: by_hand(*inputs, lambda x, _: x.var(-1, unbiased=False, keepdim=True)),
}


def inputs(dtype=torch.float32, shape=(2, 40, 40)):
    return randn(*shape, dtype=dtype) + 2, *(randn(shape[-1], dtype=dtype) for _ in range(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling, dtype):
    check(
        SPELLINGS[spelling],
        *inputs(dtype),
        fused=ONE,
        gone=["aten.var_mean", "aten.mean", "aten.sub"],
    )


def bare(x, *_):
    return F.layer_norm(x, x.shape[-1:], eps=1e-12)


@pytest.mark.parametrize(
    ("function", "rows", "fusion"),
    [
        (bare, 5, None),
        (lambda x, w: bare(x + x), 5, "residual_norm"),
        (lambda x, w: bare(x) @ w, 1, "linear_norm"),
        (lambda x, w: bare(x) @ w, 5, "linear_norm"),
        (lambda x, w: (y := bare(x)) + y @ w, 2, "linear_norm"),
    ],
    ids=["alone", "after_a_sum", "prologue", "before_several_rows", "shared"],
)
@torch.no_grad()
def test_a_constant_row_gives_zeros(function, rows, fusion):
    compiled, w = torch.compile(function, backend=(backend := Compiled())), randn(300, 300)
    for level in (0.1, -1234.567, 3.3e9, 7e30):
        assert not compiled(torch.full((rows, 300), level, device=DEVICE), w).any()
    assert backend.report.fused == ONE and (fusion is None or backend.report.fusions[fusion])


def test_the_reference_gives_a_constant_row_zeros():
    x = torch.full((2, 20_000), 0.1, device=DEVICE)
    assert not Norm(eps=1e-12, centred=True).reference(x).any()


def test_a_row_far_from_zero():
    check(bare, randn(4, 300, scale=1e-2) + 1000, fused=ONE)


def test_a_residual_and_dynamic_sizes():
    def block(x, w, b):
        return (total := x + x.sin()), SPELLINGS["functional"](total, w, b)

    assert check(block, *inputs(), fused=ONE, dynamic=True).report.fusions == {"residual_norm": 1}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *given: by_hand(*given, lambda x, _: x.var(-1, keepdim=True)), "unbiased"),
        (lambda x, w, b: F.layer_norm(x, x.shape[1:]), "last dimension"),
        (
            lambda *given: by_hand(*given, lambda x, _: x.var(-1, False, True), dim=1),
            "another tensor",
        ),
        (
            lambda *given: by_hand(*given, lambda x, _: x.sin().var(-1, False, True)),
            "another tensor",
        ),
        (lambda x, w, b: torch.native_layer_norm(x, w.shape, w, b, 1e-5)[:2], "used elsewhere"),
    ],
    ids=["unbiased", "two_dimensions", "other_mean", "other_variance", "mean_returned"],
)
def test_look_alikes(function, reason):
    check(function, *inputs(), fused={}, declined=reason)


def test_training_is_left_to_inductor():
    x, w, b = inputs()
    check(SPELLINGS["functional"], x.requires_grad_(), w, b, fused={}, declined="gradients are on")


def test_a_centred_rms_norm_is_one_launch():
    def without_bias(x, w):
        centred = x - x.mean(-1, keepdim=True)
        return w * centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)

    compiled = check(
        lambda x, w, b: without_bias(x, w), *inputs(), fused={"rms_norm": 1}, gone=["aten.mean"]
    )
    assert compiled.report.fusions == {"centred_norm": 1}
