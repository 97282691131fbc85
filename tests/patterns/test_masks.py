import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check
from numerics import DEVICE, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

ONE = {"attention": 1}
sdpa = F.scaled_dot_product_attention


def qkv(queries, keys):
    return [randn(2, 2, length, 16) for length in (queries, keys, keys)]


def by_indices(rule):
    def attend(q, k, v):
        queries, keys = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        return sdpa(q, k, v, rule(queries[:, None], keys, k.shape[2] - q.shape[2]))

    return attend


BANDS = {
    "causal": lambda q, k, shift: k <= q,
    "strict": lambda q, k, shift: q + 1 > k,
    "lower_right": lambda q, k, shift: k <= q + shift,
    "window": lambda q, k, shift: (k <= q + shift) & (k > q + shift - 20),
    "both_sides": lambda q, k, shift: ~((k - q > 3) | (q - k > 30)),
    "additive": lambda q, k, shift: torch.where(k <= q, 0.0, -math.inf),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("band", BANDS)
def test_a_band_is_never_built(band, dynamic):
    backend, attend = Compiled(), by_indices(BANDS[band])
    compiled = torch.compile(attend, backend=backend, dynamic=dynamic)
    for sizes in [(70, 150), (33, 47)] if dynamic else [(70, 150)]:
        assert_same_function(compiled, attend, *qkv(*sizes))
    assert backend.report.fused == ONE
    assert not backend.calls["prims.iota"] and not backend.calls["ntcompile.block_mask"]


@pytest.mark.parametrize(
    "rule",
    [
        lambda q, k, shift: k <= 2 * q,
        lambda q, k, shift: (k <= q) | (k < 5),
        lambda q, k, shift: k // 16 <= q // 16,
        lambda q, k, shift: (k <= q) & (k % 2 == 0),
        lambda q, k, shift: k != q,
        lambda q, k, shift: (k <= q).flip(0),
    ],
)
def test_other_masks_of_indices(rule):
    check(by_indices(rule), *qkv(70, 150), fused=ONE)


def test_causal_bias_object():
    q, k, v = qkv(5, 9)
    compiled = torch.compile(lambda *x: sdpa(*x, causal_lower_right(5, 9)), backend=Compiled())
    torch.testing.assert_close(compiled(q, k, v), sdpa(q, k, v, causal_lower_right(5, 9)))


@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("kind", ["bool", "-inf", "min"])
@pytest.mark.parametrize("spelled_out", [False, True])
def test_padded_keys_and_a_row_that_sees_nothing(spelled_out, kind, queries):
    def attend(q, k, v, mask):
        if not spelled_out:
            with sdpa_kernel(SDPBackend.MATH):  # The libraries disagree on such a row.
                return sdpa(q, k, v, mask)
        scores = q @ k.mT * 0.25
        scores = scores.masked_fill(~mask, -math.inf) if kind == "bool" else scores + mask
        return scores.softmax(-1) @ v

    mask = torch.ones(2, 1, queries, 256, dtype=torch.bool, device=DEVICE)
    mask[0, :, :, :200] = False
    mask[1, :, 1] = False
    if kind != "bool":
        mask = torch.where(mask, 0.0, -math.inf if kind == "-inf" else torch.finfo().min)
    check(attend, *qkv(queries, 256), mask, fused=ONE)


def test_layers_share_the_sorting_of_a_mask():
    def layers(q, k, v, padding):
        at = torch.arange(q.shape[2], device=q.device)
        mask = (at <= at[:, None]) & padding[:, None, None]
        for _ in range(3):
            q = sdpa(q, k, v, mask)
        return q

    padding = torch.arange(150, device=DEVICE) < torch.tensor([[150], [20]], device=DEVICE)
    compiled = check(layers, *qkv(150, 150), padding, fused={"attention": 3})
    assert compiled.calls["ntcompile.block_mask"] == 1


@pytest.mark.parametrize("queries", [1, 70])
def test_hidden_tiles_are_not_read(queries):
    q, k, v = qkv(queries, 320)
    mask = (torch.arange(320, device=DEVICE) < 100).expand(2, 1, queries, 320).contiguous()
    expected = sdpa(q, k, v, mask)
    k[:, :, 128:] = v[:, :, 128:] = math.nan
    actual = torch.compile(lambda *x: sdpa(*x), backend=Compiled())(q, k, v, mask)
    torch.testing.assert_close(actual, expected)


def under_lowest_bias(q, k, v, visible):
    lowest = q.new_full((), torch.finfo(q.dtype).min)
    return (q @ k.mT / 4 + torch.where(visible, q.new_zeros(()), lowest)).softmax(-1) @ v


def under_bias_and_selection(q, k, v, visible):
    scores = q @ k.mT / 4 + torch.where(visible, 0.0, torch.finfo(q.dtype).min)
    return scores.masked_fill(visible[2].roll(3), -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("length", [8, 200])
@pytest.mark.parametrize(
    "attend, dtype",
    [
        (under_lowest_bias, torch.float32),
        (under_lowest_bias, torch.float16),
        (under_bias_and_selection, torch.float32),
    ],
)
def test_an_added_mask_does_not_hide_an_infinite_query(attend, dtype, length):
    q, k, v = (x.to(dtype) for x in qkv(length, length))
    q[..., 0, 0], k[..., 0, 0] = math.inf, -1
    visible = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    assert attend(q, k, v, visible)[:, :, 0].isnan().all()
    backend = Compiled()
    actual = torch.compile(attend, backend=backend)(q, k, v, visible)
    assert backend.report.fused == ONE
    assert actual[:, :, 0].isnan().all() and actual[:, :, 1:].isfinite().all()


@pytest.mark.parametrize("length", [8, 200])
def test_a_causal_query_with_no_finite_score_adds_no_gradient(length):
    q, k, v = qkv(length, length)
    q[..., 0, 0], k[..., 0, 0] = math.inf, -1
    v.requires_grad_()
    backend = Compiled()
    actual = torch.compile(lambda *x: sdpa(*x, is_causal=True), backend=backend)(q, k, v)
    assert backend.report.fused == ONE
    visible = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    others = sdpa(q[:, :, 1:], k, v, visible[1:])
    torch.testing.assert_close(actual, F.pad(others, (0, 0, 1, 0)))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), v) for y in (actual, others)))


@pytest.mark.parametrize("length", [8, 200])
def test_a_query_with_no_finite_score_does_not_affect_the_others(length):
    q, k, v = qkv(length, length)
    q[..., 0].abs_()
    k[..., 0, 0] = -math.inf
    visible = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    backend = Compiled()
    actual = torch.compile(under_lowest_bias, backend=backend)(q, k, v, visible)
    assert backend.report.fused == ONE
    torch.testing.assert_close(actual[:, :, 1:], under_lowest_bias(q, k, v, visible)[:, :, 1:])
