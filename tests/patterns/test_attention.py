import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check
from numerics import DEVICE, randn
from spellings import ATTENTIONS

ONE = {"attention": 1}
GONE = ("aten.bmm", "aten.exp")
sdpa = F.scaled_dot_product_attention


def qkv(queries=9, keys=9, size=16, dtype=torch.float32, kv_heads=4):
    shapes = (4, queries), (kv_heads, keys), (kv_heads, keys)
    return [randn(2, *shape, size, dtype=dtype) for shape in shapes]


def plain(q, k, v, mask=None):
    return sdpa(q, k, v, mask)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_spelling(spelling, dtype, dynamic):
    check(ATTENTIONS[spelling], *qkv(7, 11, dtype=dtype), fused=ONE, gone=GONE, dynamic=dynamic)


def test_sizes_with_separate_symbols():
    backend, (q, k, v) = Compiled(), qkv(7, 11)
    compiled = torch.compile(plain, backend=backend, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        assert_same_function(compiled, plain, q, k, v, randn(7, 11))
        assert_same_function(compiled, plain, *qkv(5, 13), randn(5, 13))
        assert backend.report.fused == ONE and len(backend.graphs) == 1
        assert_same_function(compiled, plain, q, k[:1], v[:1], randn(7, 11))
        with pytest.raises(RuntimeError):
            compiled(q, k, v, randn(7, 12))


def test_grouped_einsum():
    def grouped(q, k, v):
        scores = torch.einsum("bqhgd,bkhd->bhgqk", q, k) * 0.25
        return torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), v)

    check(grouped, randn(2, 7, 2, 3, 16), randn(2, 9, 2, 16), randn(2, 9, 2, 16), fused=ONE)


@pytest.mark.parametrize("spelling", ["sdpa", "matmul"])
@pytest.mark.parametrize("shape", [(9, 16), (3, 9, 16)])
def test_fewer_dimensions(spelling, shape):
    check(ATTENTIONS[spelling], *(randn(*shape) for _ in range(3)), fused=ONE)


@pytest.mark.parametrize("spelling", ["sdpa", "matmul"])
def test_default_scale_follows_a_dynamic_head_size(spelling):
    backend = Compiled()
    compiled = torch.compile(ATTENTIONS[spelling], backend=backend, dynamic=True)
    for size in (64, 128):
        assert_same_function(compiled, ATTENTIONS[spelling], *qkv(size=size))
    assert backend.report.fused["attention"] == len(backend.graphs)


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda q, k, v: (q @ k.permute(0, 2, 3, 1)).softmax(-1) @ v, 1),
        (lambda q, k, v: (q @ k).softmax(-1) @ v, 1),
        (lambda q, k, v: (q @ k.mT / 3).softmax(-1) @ v, 1),
        (lambda q, k, v: (q @ k.mT * -2).softmax(-1) @ v.mT, 1),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, 0),
        (lambda q, k, v: (q @ k.mT).softmax(1) @ v, 0),
        (lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v, 0),
        (lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v, 0),
        (lambda q, k, v: v @ (q @ k.mT).softmax(-1), 0),
        (lambda q, k, v: (q @ k.mT * v).softmax(-1) @ v, 0),
        (lambda q, k, v: (q @ k.mT).log_softmax(-1) @ v, 0),
        (lambda q, k, v: ((w := (q @ k.mT).softmax(-1)) @ v, w), 0),
        (lambda q, k, v: ((s := q @ k.mT).softmax(-1) @ v, s), 0),
    ],
)
def test_no_dimension_or_constant_is_taken_for_granted(function, fused):
    check(function, *(randn(4, 4, 4, 4) for _ in range(3)), fused={"attention": fused})


@pytest.mark.parametrize("spelling", ["sdpa", "matmul"])
@pytest.mark.parametrize(
    ("spread", "in_place"),
    [
        (lambda x: x.repeat_interleave(2, 1), True),
        (lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2), True),
        (lambda x: x.repeat(1, 2, 1, 1), False),
        (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), False),
    ],
)
def test_only_interleaved_heads_are_grouped(spelling, spread, in_place):
    def grouped(q, k, v):
        return ATTENTIONS[spelling](q, spread(k), spread(v))

    check(grouped, *qkv(kv_heads=2), fused=ONE, gone=["aten.clone"] if in_place else [])


def test_enable_gqa():
    check(lambda *x: sdpa(*x, is_causal=True, enable_gqa=True), *qkv(kv_heads=2), fused=ONE)


@pytest.mark.parametrize("use", [
    lambda out: out.transpose(1, 2).view(2, 9, 64),
    lambda out: (out.transpose(1, 2).contiguous().mul_(2), out),
    lambda out: out,
])  # fmt: skip
def test_result_has_eagers_strides(use):
    def attend(packed):
        out = sdpa(*(x.view(2, 9, 4, 16).transpose(1, 2) for x in packed.chunk(3, -1)))
        if out.dtype == torch.float64:  # On a GPU, the reference comes in another layout.
            out = out.transpose(1, 2).contiguous().transpose(1, 2)
        return use(out)

    check(attend, randn(2, 9, 192), fused=ONE, inductor=True)


def test_autocast_with_mixed_dtypes():
    q, k, v = qkv()
    with torch.autocast(DEVICE, torch.bfloat16):
        check(plain, q, k, v.bfloat16(), randn(9, 9), fused=ONE)


@pytest.mark.parametrize(
    ("function", "inputs", "reason"),
    [
        (plain, lambda: qkv(size=584), "more than 576"),
        (plain, lambda: [x.requires_grad_() for x in qkv(size=264)], "256 elements, in training"),
        (plain, lambda: qkv(dtype=torch.float64), "float64"),
        (plain, lambda: qkv(queries=0), "empty"),
        (plain, lambda: [x[None] for x in qkv()], "four dimensions"),
        (plain, lambda: [x.requires_grad_() for x in (*qkv(), randn(9, 9))], "needs a gradient"),
    ],
)
def test_unsupported_call_is_declined(function, inputs, reason):
    assert len(check(function, *inputs(), fused={}, declined=reason).report.declined) == 1


def _loss(q, k, v):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return sdpa(q, k, v, is_causal=True).square().sum()


@pytest.mark.parametrize(
    "transformed",
    [
        lambda q, k, v: torch.func.grad(_loss)(q, k, v),
        lambda q, k, v: torch.func.jvp(lambda q: _loss(q, k, v), (q,), (v,)),
        lambda q, k, v: torch.vmap(_loss)(q, k, v),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_function_transforms(transformed):
    inputs = qkv()
    compiled = torch.compile(transformed, backend=Compiled())
    torch.testing.assert_close(compiled(*inputs), transformed(*inputs), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16]
)
@pytest.mark.parametrize("masked", [False, True])
def test_gradients_with_grouped_heads(dtype, masked):
    def attend(q, k, v, mask):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return sdpa(q, k, v, mask if masked else None, is_causal=not masked)

    inputs = (x.requires_grad_() for x in qkv(70, 140, dtype=dtype, kv_heads=2))
    mask = torch.rand(2, 1, 70, 140, device=DEVICE) < 0.5
    compiled = check(attend, *inputs, mask, fused=ONE, gone=GONE)
    assert compiled.calls["ntcompile.attention_backward"] == 1


def test_gradients_under_checkpointing_and_autocast():
    def block(q, k, v):
        return torch.utils.checkpoint.checkpoint(
            lambda *x: sdpa(*x, is_causal=True).sin(), q, k, v, use_reentrant=False
        )

    with torch.autocast(DEVICE, torch.bfloat16):
        compiled = check(
            block, *(x.requires_grad_() for x in qkv(70, 70)), fused=ONE, inductor=True
        )
    assert compiled.calls["ntcompile.attention"] == 2


def test_bias_in_the_product_and_a_mask_after_it():
    def attend(q, k, v, bias, mask):
        scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.25)
        return (scores.view(2, 4, 9, 9) + mask).softmax(-1) @ v

    check(attend, *qkv(), randn(8, 1, 9), randn(2, 1, 9, 9), fused=ONE)


@pytest.mark.parametrize("as_bias", [False, True])
def test_a_floor_keeps_a_fully_masked_row_finite(as_bias):
    def attend(q, k, v, bias):
        scores = q @ k.mT + bias if as_bias else (q @ k.mT).masked_fill(bias < 0, -math.inf)
        lowest = q.new_full((), torch.finfo(torch.float32).min)
        return torch.max(scores, lowest).softmax(-1) @ v

    bias = torch.full((9, 9), -math.inf, device=DEVICE).triu()
    check(attend, *qkv(), bias, fused=ONE)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v: (q @ k.mT).clamp(min=-1).softmax(-1) @ v, "more than scaled"),
        (lambda q, k, v: (q @ k.mT * v[..., :1]).softmax(-1) @ v, "more than scaled"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).clamp(max=0.5) @ v, "changed"),
        (lambda q, k, v: v.mT @ (q @ k.mT).softmax(-1).mT, "right operand"),
        (lambda q, k, v: (e := (q @ k.mT).exp()) @ v / e.sum(-1, True), "weights are not `exp"),
        (lambda q, k, v: (q @ k.mT).log_softmax(-1).exp() @ v, "weights are not `exp"),
    ],
)
def test_a_step_that_the_kernel_lacks_is_a_near_miss(function, reason):
    check(function, *qkv(), fused={}, declined=reason)


def test_a_router_is_no_near_miss():
    compiled = check(lambda x, w: (p := (x @ w).softmax(-1)) / p.amax(), randn(5, 8), randn(8, 4))
    assert not compiled.report.declined


def test_alibi():
    def attend(q, k, v, slopes):
        at = torch.arange(9, device=DEVICE)
        bias = (slopes * (at - at[:, None])).masked_fill(at > at[:, None], -math.inf)
        return sdpa(q, k, v, bias), (q @ k.mT * 0.25 + bias).softmax(-1) @ v

    check(attend, *qkv(), randn(4, 1, 1), fused={"attention": 2})


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, t, bias: (q @ k.mT / t).softmax(-1) @ v,
        lambda q, k, v, t, bias: (t[0] * (q @ k.mT) * 0.1 + bias).softmax(-1) @ v,
        lambda q, k, v, t, bias: torch.ops.aten._safe_softmax((q / 2) @ k.mT + bias.log(), -1) @ v,
    ],
    ids=["divisor", "factor", "safe_softmax"],
)
def test_a_tensor_as_the_scale_and_a_safe_softmax(function, trained):
    bias = torch.ones(7, 11, device=DEVICE).tril(-1)  # Its logarithm hides the first row.
    inputs = [x.requires_grad_(trained) for x in qkv(7, 11)]
    check(function, *inputs, torch.tensor([4.0], device=DEVICE), bias, fused=ONE, gone=GONE)


@pytest.mark.parametrize(
    ("function", "sizes", "dtype", "trained"),
    [
        (lambda q, k, s: q @ k.mT * s, (4, 1, 1), torch.float32, True),
        (lambda q, k, s: q @ k.mT / s * 0.125, (2, 4, 1, 1), torch.bfloat16, False),
        (lambda q, k, s: s * (q @ k.mT), (2, 1, 1, 1), torch.float32, False),
        (
            lambda q, k, s: ((q @ k.mT).view(8, -1, 33) * s).view(2, 4, -1, 33),
            (8, 1, 1),
            None,
            True,
        ),
    ],
    ids=["heads", "batches_and_heads", "batches", "flat"],
)
def test_a_scale_for_each_head(function, sizes, dtype, trained):
    def attend(q, k, v, scales):
        return function(q, k, scales).softmax(-1) @ v

    inputs = [x.requires_grad_(trained) for x in qkv(20, 33, dtype=dtype)]
    scales = (randn(*sizes, dtype=dtype).abs() + 0.5) / 4  # Near the usual scale of these heads.
    check(attend, *inputs, scales, fused=ONE, gone=GONE)


@pytest.mark.parametrize("trained", [False, True])
def test_the_formula_behind_sdpa(trained):
    def attend(q, k, v):
        return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, is_causal=True)[0]

    check(attend, *(x.requires_grad_(trained) for x in qkv()), fused=ONE, gone=GONE)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_a_mask_after_a_bias_drops_a_nan_and_may_be_scaled(fill):
    def attend(q, k, v, bias, padding):
        return ((q @ k.mT + bias).masked_fill(padding, fill) / 0.7).softmax(-1) @ v

    q, k, v = qkv(7, 11)
    k[:, :, 9:] = math.nan
    check(attend, q, k, v, randn(7, 11), torch.arange(11, device=DEVICE) >= 9, fused=ONE)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    ("fill", "step"), [(-1e4, 2**-11), (-1e6, 2**-5), (torch.finfo(torch.float32).min, 1.0)]
)
def test_a_row_of_padding_does_not_round_another_bias(fill, step, trained):
    def attend(q, k, v, bias, padding):
        return (q @ k.mT + bias + padding).softmax(-1) @ v

    # Half a rounding of the fill in the score and half in the bias: eager adds them exactly.
    q, k, v = qkv()
    bias = step * (torch.arange(9, device=DEVICE) % 2)
    q[:, :, 0], k[..., 0] = torch.eye(16, device=DEVICE)[0], bias
    padding = torch.zeros(9, 9, device=DEVICE)
    padding[0] = fill
    check(attend, *(x.requires_grad_(trained) for x in (q, k, v)), bias, padding, fused=ONE)


def test_a_row_of_padding_has_the_formulas_gradients():
    inputs, mask = [x.requires_grad_() for x in qkv()], torch.zeros(9, 9, device=DEVICE)
    mask[0] = torch.finfo(torch.float32).min
    backend = Compiled()
    compiled = torch.compile(lambda q, k, v: sdpa(q, k, v, mask), backend=backend)

    def formula(q, k, v):  # In the layout of SDPA's result, which depends on the device.
        return torch.empty_like(sdpa(q, k, v, mask)).copy_((q @ k.mT / 4 + mask).softmax(-1) @ v)

    assert_same_function(compiled, formula, *inputs)
    assert backend.report.fused == ONE


def test_masks_that_come_from_a_split():
    def in_chunks(q, k, v, mask):
        chunks = zip(q.split(4, 2), mask.split(4))
        return torch.cat([F.scaled_dot_product_attention(a, k, v, m) for a, m in chunks], 2)

    check(in_chunks, *qkv(8, 11), randn(8, 11) > -1, fused={"attention": 2})


def test_only_dropout_is_called_dropout():
    def attend(q, k, v):
        return ((q @ k.mT).softmax(-1) * q[..., :1]) @ v

    assert "dropout" not in check(attend, *qkv(7, 11), fused={}, declined="changed").reasons
