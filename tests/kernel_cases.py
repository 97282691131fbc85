"""Calls of every op, for the tests against float64 and for compiling without a GPU."""

import dataclasses
import math

import torch
from numerics import DEVICE, randn

from ntcompile.ops import (
    Attention,
    AttentionBackward,
    BlockMask,
    CachedAttention,
    Checksum,
    Dequantize,
    Experts,
    GatedActivation,
    Gemm,
    LinearCrossEntropy,
    MatmulNnz,
    Norm,
    Normalize,
    RmsNormBackward,
    Rope,
    Route,
    RoutedExperts,
    Sample,
)
from ntcompile.ops.attention.attention import Attending
from ntcompile.ops.experts import ExpertInput
from ntcompile.ops.gemm.epilogues import Activate, Add, Clamp, LowRank, Multiply, Square
from ntcompile.ops.gemm.gemm import Projection
from ntcompile.ops.gemm.integers import Integers, TilePacked
from ntcompile.ops.gemm.prologues import Prologue
from ntcompile.ops.gemm.quantised import Float8
from ntcompile.ops.gemm.scales import Rescaled
from ntcompile.ops.gemm.weights import Dense, Rounded
from ntcompile.ops.matmul_nnz import Count

CASES = {}


def cases(**variants):
    """Register a function of a dtype and options that builds a call, once for each variant."""

    def register(build):
        for name, options in variants.items():
            CASES[f"{build.__name__}-{name}"] = lambda dtype, o=options: build(dtype, **o)
        return build

    return register


def laid_out(layout, *shape, dtype, scale=1.0):
    *rows, width = shape
    if layout == "transposed":
        return randn(*rows[:-1], width, rows[-1], dtype=dtype, scale=scale).mT
    if layout == "every_second":
        return randn(*rows, 2 * width, dtype=dtype, scale=scale)[..., ::2]
    if layout == "offset":
        return randn(math.prod(shape) + 1, dtype=dtype, scale=scale)[1:].view(shape)
    if layout == "broadcast":
        return randn(1, *shape[1:], dtype=dtype, scale=scale).expand(shape)
    if layout == "packed":
        return randn(*rows, 3 * width, dtype=dtype, scale=scale)[..., width : 2 * width]
    return randn(*shape, dtype=dtype, scale=scale)


LAYOUTS = {
    layout: {"layout": layout}
    for layout in ("transposed", "every_second", "offset", "broadcast", "packed")
}


@cases(
    plain={},
    residual={"residual": True},
    one_row={"shape": (1, 576)},
    no_rows={"shape": (0, 64)},
    wide={"shape": (2, 20000), "residual": True},
    unweighted={"weighted": False},
    offset_weight={"offset": 1.0},
    heads={"shape": (2, 3, 5, 80), "order": [0, 2, 1, 3]},
    **LAYOUTS,
)
def rms_norm(
    dtype, shape=(3, 7, 96), layout=None, residual=False, weighted=True, offset=0.0, order=None
):
    weight = randn(shape[-1], dtype=dtype) if weighted else None
    return Normalize(
        x=laid_out(layout, *shape, dtype=dtype),
        residual=randn(*shape, dtype=dtype) if residual else None,
        norm=Norm(weight=weight, eps=1e-3, offset=offset, dtype=dtype),
        order=order or list(range(len(shape))),
    )


@cases(
    plain={},
    summed={"uses": 3, "residual": True},
    many_rows={"shape": (1030, 200), "uses": 2},
    no_rows={"shape": (0, 64)},
    no_eps={"eps": 0.0},
    widest={"shape": (3, 8192), "uses": 3, "residual": True},
    heads={"shape": (2, 3, 5, 80), "order": [0, 2, 1, 3]},
    **LAYOUTS,
)
def rms_norm_backward(
    dtype, shape=(3, 7, 96), layout=None, uses=1, residual=False, eps=1e-3, order=None
):
    return RmsNormBackward(
        x=laid_out(layout, *shape, dtype=dtype),
        weight=randn(shape[-1], dtype=dtype),
        output_grads=[randn(*shape, dtype=dtype) for _ in range(uses)],
        residual_grad=randn(*shape, dtype=dtype) if residual else None,
        eps=eps,
        dtype=dtype,
        weight_dtype=dtype,
        order=order or list(range(len(shape))),
    )


@cases(
    plain={},
    residual={"residual": True},
    one_row={"shape": (1, 576)},
    wide={"shape": (2, 20000), "residual": True},
    heads={"shape": (2, 3, 5, 80), "order": [0, 2, 1, 3]},
    **LAYOUTS,
)
def rms_norm_with_rstd(dtype, **changes):
    return dataclasses.replace(rms_norm(dtype, **changes), keep_rstd=True)


def with_norm(call, **changes):
    return dataclasses.replace(call, norm=dataclasses.replace(call.norm, **changes))


@cases(plain={})
def rms_norm_dynamic_eps(dtype):
    eps = torch.tensor([0.3], device=DEVICE)
    return with_norm(rms_norm(dtype), dynamic_eps=eps)


@cases(plain={}, residual={"residual": True}, bare={"weighted": False})
def layer_norm(dtype, **options):
    call = rms_norm(dtype, **options)
    call.x += 3
    bias = None if call.norm.weight is None else randn(len(call.norm.weight), dtype=dtype)
    return with_norm(call, bias=bias, centred=True)


@cases(plain={})
def sandwich_norm(dtype):
    first = Norm(weight=randn(96, dtype=dtype), eps=0.1, offset=1.0, dtype=dtype)
    return dataclasses.replace(rms_norm(dtype, residual=True), first=first)


@cases(
    plain={},
    gelu={"activation": "gelu"},
    gelu_tanh={"activation": "gelu_tanh"},
    clamped={"slope": 1.702, "gate_max": 1.0, "up_min": -1.0, "up_max": 1.5, "up_shift": 1.0},
    vector={"shape": (1000,)},
    no_rows={"shape": (0, 64)},
    **LAYOUTS,
)
def gate(dtype, shape=(3, 5, 700), layout=None, **options):
    gate, up = (laid_out(layout, *shape, dtype=dtype, scale=2) for _ in range(2))
    return GatedActivation(gate=gate, up=up, dtype=dtype, order=list(range(len(shape))), **options)


@cases(
    halves={},
    half_tables={"table": 40},
    interleaved={"interleaved_in": True, "interleaved_out": True},
    interleaved_half_tables={"interleaved_in": True, "interleaved_out": True, "table": 40},
    interleaved_to_halves={"interleaved_in": True},
    one_input={"heads": (3,)},
    **LAYOUTS,
)
def rope(dtype, heads=(6, 2), table=80, layout=None, **options):
    return Rope(
        inputs=[laid_out(layout, 2, 9, n, 80, dtype=dtype).transpose(1, 2) for n in heads],
        cos=randn(2, 1, 9, table, dtype=dtype),
        sin=randn(2, 1, 9, table, dtype=dtype),
        dtype=dtype,
        orders=[0, 2, 1, 3, 0, 1, 2, 3][: 4 * len(heads)],
        **options,
    )


RELU = Activate("relu")


@cases(
    plain={},
    relu={"bias": True, "relu": True, "counts": (Count(">"),)},
    relu_squared={"bias": True, "relu": True, "squared": True, "keep_rounded": True},
    magnitude={"counts": (Count(">", 0.5, absolute=True), Count(negated=True, per="row"))},
    zeros_in_all={"relu": True, "counts": (Count(negated=True, per="all"),)},
    large_in_all={"sizes": (1300, 1416, 72), "counts": (Count("<=", per="all"),)},
    gated={"relu": True, "squared": True, "keep_rounded": True, "gated": True},
    large_gated={"sizes": (1300, 1416, 72), "relu": True, "gated": True},
    residual={"bias": True, "residual": True},
    large={"sizes": (1300, 1416, 72), "bias": True, "relu": True, "residual": True},
    large_linear={"sizes": (2048, 2176, 64), "layout": "transposed", "relu": True},
    large_training={
        "sizes": (1300, 1416, 72),
        "relu": True,
        "squared": True,
        "keep_rounded": True,
    },
    one_row={"sizes": (1, 70, 33)},
    no_rows={"sizes": (0, 70, 33)},
    **LAYOUTS,
)
def matmul_nnz(
    dtype,
    sizes=(130, 70, 50),
    layout=None,
    bias=False,
    relu=False,
    residual=False,
    gated=False,
    squared=False,
    **options,
):
    (m, n, k), after_rounding = sizes, (Square(),) * squared
    if gated:
        mask, thresholds = randn(m) > 0, randn(n, dtype=dtype)
        counts = Count("<=", thresholds, row_weights=mask), Count(per="row", row_weights=mask * 3)
        options["counts"] = counts
        after_rounding += (Multiply(randn(m, n, dtype=dtype)),)
    shapes = [(n,)] * bias + [(m, n)] * residual
    return MatmulNnz(
        a=laid_out(layout if m < 1000 else None, m, k, dtype=dtype),
        b=laid_out(layout, k, n, dtype=dtype, scale=k**-0.5),
        epilogue=(*(Add(randn(*shape, dtype=dtype)) for shape in shapes), *[RELU] * relu),
        after_rounding=after_rounding,
        **options,
    )


_GEMMS = {
    "plain": {},
    "qkv": {"columns": (96, 33, 40), "bias": True, "offset": 0.0},
    "gated": {"gate": (Clamp(None, 1.0), Activate("silu", 1.7)), "bias": True, "offset": 1.0},
    "residual": {"residual": True, "bias": True},
    "strided": {"layout": "every_second"},
    "transposed": {"layout": "transposed", "columns": (104, 24), "offset": 0.0},
    "rounded": {"stored": torch.float32},
    "layer_norm": {"offset": 0.0, "norm": "layer", "bias": True, "layout": "transposed"},
    "sandwich": {"offset": 1.0, "norm": "sandwich", "columns": (96, 33)},
    "shared": {"offset": 1.0, "shared": True, "columns": (12, 33)},
    "adapted": {"rank": 12, "gate": (Activate("gelu"),)},
}
_CODED = {
    "int8": {"columns": (96, 33), "bias": True, "offset": 0.0},
    "fp8_blocks": {"residual": True},
    "nibbles": {"gate": (Activate("silu"),), "offset": 1.0, "norm": "layer"},
    "halves": {"rank": 12},
    "words_across": {},
    "tile_packed": {"columns": (104, 24), "offset": 0.0, "norm": "sandwich"},
    "tile_packed_wide": {"columns": (104,), "gate": (Activate("silu"),), "offset": 0.0},
    "nibbles_wide": {"columns": (70, 33), "bias": True},
    "words": {"residual": True},
}
# More tiles of outputs than any GPU holds programs for.
_TALL = {
    "nibbles": {"columns": (5501,)},
    "tile_packed_wide": {"columns": (5512, 24), "gate": (), "norm": "sandwich"},
    "nibbles_wide": {"columns": (33, 5501), "offset": 0.0, "shared": True},
    "words": {"columns": (5501,)},
}


def random_words(*shape, dtype=torch.uint8):
    shape = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE).view(dtype)


def quantised(kind, n, k, dtype):
    """A weight of that format, with elements of about `k ** -0.5`."""

    def scaled(codes, size, block_n, block_k, operation="mul"):
        shape = [math.ceil(s / (block or s)) for s, block in ((n, block_n), (k, block_k))]
        return Rescaled(codes, operation, randn(*shape, dtype=dtype, scale=size), block_n, block_k)

    unit = k**-0.5
    if kind == "int8":
        codes = Integers(random_words(n, k, dtype=torch.int8), signed=True)
        return scaled(codes, unit / 74, 1, 0)
    if kind == "fp8_blocks":
        return scaled(Float8(randn(n, k, scale=50).to(torch.float8_e4m3fn)), unit / 50, 48, 128)
    if kind == "nibbles":
        zeros = random_words(n, k // 96) % 16
        codes = Rescaled(Integers(random_words(n, k // 2), 4, False, (4, 0)), "sub", zeros, 1, 96)
        return scaled(codes, unit / 6, 1, 96)
    if kind == "halves":
        return Rescaled(Integers(random_words(n, k // 2), 4, True, (0, 4), k // 2), "div", 5 / unit)
    if kind == "words_across":
        words = random_words(k // 8, n, dtype=torch.int32).T
        divisors = (randn(k // 32, n, dtype=dtype).abs() + 1).T * (3 / unit)
        return Rescaled(Integers(words, 4, True, tuple(range(0, 32, 4))), "div", divisors, 1, 32)
    if kind == "nibbles_wide":
        codes = Integers(random_words(n, k // 2, dtype=torch.int8), 4, True, (4, 0))
        return scaled(codes, unit / 5, 1, 384)
    if kind == "words":
        codes = Integers(random_words(n, k // 8, dtype=torch.int32), 4, False, (*range(0, 32, 4),))
        return scaled(Rescaled(codes, "sub", random_words(n, 1) % 16, 1, 0), unit / 6, 1, 0)
    group = 128 if kind == "tile_packed_wide" else 64
    codes = TilePacked(random_words(n // 8, k // 128, 32, 4, dtype=torch.int32))
    return scaled(scaled(Rescaled(codes, "sub", 8.0), unit / 5, 1, group), unit, 1, group, "add")


@cases(**{kind: {"kind": kind} for kind in _CODED})
def dequantize(dtype, kind):
    return Dequantize(weight=quantised(kind, 104, 1152, dtype), dtype=dtype)


@cases(
    **{f"{n}_{rows}": {**o, "rows": rows} for n, o in _GEMMS.items() for rows in (1, 2, 5, 32, 70)},
    **{f"{n}_{r}": {**o, "rows": r, "codes": n} for n, o in _CODED.items() for r in (1, 2, 5)},
    split={"rows": 20, "columns": (40,), "residual": True},
    split_tall={"rows": 100, "columns": (56,), "bias": True, "width": 1104},
    tall={"rows": 40, "columns": (96, 40), "bias": True, "offset": 0.0, "width": 1104},
    tall_gated={"rows": 100, "columns": (72,), "gate": (RELU,), "width": 272},
    one_step={"rows": 7, "columns": (24, 9), "offset": 1.0, "width": 1000},
    one_step_gated={"rows": 12, "columns": (40,), "offset": 0.0, "width": 200, "gate": (RELU,)},
    shared_layer_norm={"rows": 2, "offset": 0.0, "norm": "layer", "shared": True},
    shared_int8={"rows": 1, "offset": 0.0, "shared": True, "codes": "int8"},
    shared_tile_packed={
        "rows": 1,
        "offset": 0.0,
        "shared": True,
        "codes": "tile_packed",
        "columns": (104,),
    },
    shared_transposed={"rows": 1, "offset": 0.0, "shared": True, "layout": "transposed"},
    **{
        f"{n}_rounds": {**_CODED[n], **o, "rows": 1, "codes": n, "width": 1920}
        for n, o in _TALL.items()
    },
    nibbles_70={**_CODED["nibbles"], "rows": 70, "codes": "nibbles"},
)
def gemm(
    dtype, rows, columns=(100,), bias=False, residual=False, layout=None, gate=(), offset=None,
    stored=None, norm="rms", rank=0, codes=None, shared=False, width=None,
):  # fmt: skip
    width = width or (1152 if codes else 1096)

    def projection(n):
        matrix = laid_out(layout, n, width, dtype=stored or dtype, scale=width**-0.5)
        weight = (
            Dense(matrix) if matrix.dtype == dtype else Rounded(matrix, dtype == torch.bfloat16)
        )
        if codes:
            weight = quantised(codes, n, width, dtype)
        adapter = LowRank(randn(rows, rank), randn(n, rank, scale=0.2), 0.5)
        return Projection(
            weight, (Add(randn(n, dtype=dtype)),) * bias + (Add(adapter),) * bool(rank)
        )

    first, *others = map(projection, columns)
    if gate:
        first = first.then(Multiply(projection(columns[0]).then(*gate)))
    if residual:
        first = first.then(Multiply(0.5), Add(randn(rows, columns[0], dtype=dtype)))
    norm_bias, stream = randn(width, dtype=dtype), randn(rows, width, dtype=dtype)
    before = Norm(weight=randn(width, dtype=dtype), eps=0.1, dtype=dtype)
    own = Norm(weight=randn(width, dtype=dtype), eps=1e-3, offset=offset, dtype=dtype)
    prologue = Prologue(norm=own, is_shared=shared)
    if norm == "layer":
        prologue = with_norm(prologue, bias=norm_bias, centred=True)
    if norm == "sandwich":
        prologue = Prologue(norm=own, first=before, residual=stream)
    return Gemm(
        x=laid_out(layout, rows, width, dtype=dtype),
        prologue=None if offset is None else prologue,
        projections=(first, *others),
        dtype=dtype,
        preload_weights=True,
    )


@cases(one_row={"rows": 1}, few_rows={"rows": 5}, all_zero={"rows": 1, "least": 9})
def skip_zeros(dtype, rows, least=1):
    weight = Dense(randn(1100, 300, dtype=dtype, scale=0.1).T)
    epilogue = (Add(randn(300, dtype=dtype)), Add(randn(rows, 300, dtype=dtype)))
    x = (randn(rows, 1100, dtype=dtype) - least).relu()
    return Gemm(x=x, projections=(Projection(weight, epilogue),), dtype=dtype, skips_zeros=True)


@cases(
    summed={"summed": True, "wanted": "x weight bias"},
    capped={"softcap": 3.0, "scale": 0.4, "label_smoothing": 0.1, "wanted": "weight"},
    long_rows={"rows": 12, "classes": 5 << 14, "wanted": "weight"},
    no_bias={"bias": False, "wanted": "x weight"},
)
def cross_entropy(dtype, rows=70, classes=301, bias=True, **options):
    return LinearCrossEntropy(
        x=randn(rows, 24, dtype=dtype),
        weight=randn(classes, 24, dtype=dtype, scale=0.3),
        bias=randn(classes, dtype=dtype) if bias else None,
        labels=torch.randint(5, classes, (rows,), device=DEVICE) * (randn(rows) > -1),
        loss_grad=randn(rows),
        ignore_index=0,
        **options,
    )


@cases(padded_rows={"classes": 328})
def cross_entropy_gradients(dtype, classes):
    # In float32, cuBLAS sums x's gradient in another order than eager's, and misses the bound.
    wanted = "weight bias" if dtype == torch.float32 else "x weight bias"
    return cross_entropy(dtype, classes=classes, wanted=wanted)


_EXPERTS = {
    "gated": {"residual": True},
    "alternating": {"gate_parity": 0, "layout": "transposed", "bias": True, "bounds": "skip"},
    "ungated": {"gated": False, "bounds": "wrap", "bias": True},
    "nibbles": {"codes": "nibbles"},
}


@cases(
    **{f"{n}_{t}": {**o, "tokens": t} for n, o in _EXPERTS.items() for t in (2, 9)},
    **{f"{n}_short_tile": {**o, "tokens": 68, "spread": 0} for n, o in _EXPERTS.items()},
    **{f"{n}_1": {**o, "tokens": 1} for n, o in _EXPERTS.items()},
    **{f"reordered_{t}": {"tokens": t, "is_reordered": True, "codes": "nibbles"} for t in (2, 9)},
    one_expert_has_all={"tokens": 350, "bounds": "clamp", "spread": 0},
)
def experts(
    dtype, tokens, gated=True, gate_parity=None, layout=None, bias=False, residual=False,
    bounds="clamp", codes=None, spread=1, sizes=(264, 40), is_reordered=False,
):  # fmt: skip
    count, top_k, width, inner = (6, 3, 192, 96) if codes else (6, 3, *sizes)

    def weight(n, k):
        if codes:
            stack = quantised(codes, count * n, k, dtype)
            return stack.map(lambda operand: operand.unflatten(0, (count, n)))
        return Dense(laid_out(layout, count, n, k, dtype=dtype, scale=k**-0.5))

    def projection(weight):
        return Projection(weight, (Add(randn(count, inner, dtype=dtype)),) * bias)

    def orders(k):
        return randn(count, k).argsort().int() if is_reordered else None

    up = projection(weight(inner if gate_parity is None else 2 * inner, width))
    gate = projection(weight(inner, width) if gate_parity is None else None)
    low, high = (-count, count) if bounds == "wrap" else (-1, count + 1)
    ids = torch.randint(low, high, (tokens, top_k + is_reordered), device=DEVICE) * spread
    return Experts(
        x=randn(tokens, width, dtype=dtype),
        ids=ids[:, :top_k],
        topk_weights=randn(tokens, top_k),
        up=up.then(Multiply(gate.then(Activate("silu")))) if gated else up.then(RELU),
        gate_parity=gate_parity,
        down=weight(width, inner),
        down_bias=randn(count, width, dtype=dtype) if bias else None,
        up_input=ExpertInput(order=orders(width)),
        down_input=ExpertInput(order=orders(inner)),
        bounds=bounds,
        epilogue=(Add(randn(tokens, width, dtype=dtype)),) * residual,
        dtype=dtype,
        dot_dtype=dtype,
    )


@cases(
    plain={"after": "softmax"},
    softmax={"before": "softmax", "after": "sum"},
    sigmoid={"before": "sigmoid"},
)
def route(dtype, **options):
    """The logits are far apart or equal, so that no rounding decides."""
    logits = (randn(70, 12) * 2).round().to(dtype) / 2
    logits[0, 3:], logits[1, 5], logits[2] = -math.inf, math.nan, -0.0
    logits[2, 7] = 0.0
    return Route(logits=logits, score_dtype=dtype, top_k=5, dtype=dtype, **options)


@cases(
    **{f"tokens_{n}": {"tokens": n, "before": "softmax", "after": "sum"} for n in (1, 2, 3)},
    ties={"tokens": 2, "step": 4.0, "after": "softmax"},
    nibbles={"tokens": 1, "before": "sigmoid", "codes": "nibbles"},
)
def routed_experts(dtype, tokens, step=0.5, codes=None, **options):
    logits = (randn(tokens, 6) / step).round().to(dtype) * step
    choice = Route(logits=logits, score_dtype=dtype, top_k=3, dtype=torch.float32, **options)
    chosen = experts(dtype, tokens, residual=True, codes=codes)
    return RoutedExperts(
        route=choice, experts=dataclasses.replace(chosen, ids=None, topk_weights=None)
    )


def make_mask(kind, queries, keys, dtype):
    """Batch row 0 is padded on the left, and its first query sees nothing."""
    visible = torch.ones(2, 1, queries, keys, dtype=torch.bool, device=DEVICE).tril(keys - queries)
    visible[0, :, :, : keys // 2] = False
    visible[0, :, 0] &= queries == 1
    if kind == "bool":
        return visible
    if kind == "bias":
        return randn(1, 4, queries, keys, dtype=dtype)
    fill = -math.inf if kind == "-inf" else torch.finfo(torch.bfloat16).min
    return torch.where(visible, 0.0, fill)


@cases(
    bool={},
    by_keys={"by_keys": True},
    band={"lower": -70, "upper": 0},
    fill={"fill": -3e38},
    soft_fill={"fill": -1e4},
    minimum={"kind": "min"},
    bias={"kind": "bias"},
    one_query={"queries": 1},
    few_queries={"queries": 5, "kind": "min"},
    few_in_a_band={"queries": 20, "keys": 2500, "lower": -700, "from_end": True},
)
def block_mask(dtype, kind="bool", queries=200, keys=330, **options):
    return BlockMask(mask=make_mask(kind, queries, keys, dtype), **options)


def sorted_tiles(call, by_keys=False):
    mask = call.mask.expand(-1, -1, call.query.shape[2], call.key.shape[2])
    band = {name: getattr(call, name) for name in ("fill", "lower", "upper", "from_end")}
    return BlockMask(mask=mask, by_keys=by_keys, **band).reference()[0].int()


DIFFERENTIABLE = {
    "plain": {},
    "causal": {"upper": 0},
    "lower_right": {"upper": 0, "from_end": True},
    "window": {"upper": 0, "lower": -140, "from_end": True},
    "bool": {"mask": "bool"},
    "bool_unsorted": {"mask": "bool", "sort": False},
    "bool_window": {"mask": "bool", "lower": -70, "from_end": True},
    "minus_infinity": {"mask": "-inf"},
    "minimum": {"mask": "min"},
    "bias": {"mask": "bias"},
    "replacing_bias": {"mask": "min", "fill": -1e30},
    "fill": {"mask": "bool", "fill": -3e38},
    "head_80": {"size": 80, "upper": 0},
    "head_256": {"size": 256, "mask": "bool"},
    "wide_keys": {"size": 256, "value_size": 128, "mask": "min"},
    "narrow_values": {"size": 48, "value_size": 8},
    "negative_scale": {"scale": -0.3},
    "softcap": {"softcap": 2.0, "upper": 0},
    "sinks": {"sinks": True, "mask": "bool"},
    "dropout": {"dropout": 0.3, "upper": 0},
    "everything": {"dropout": 0.1, "softcap": 1.5, "sinks": True, "mask": "bias"},
}
_ATTENTIONS = {
    **DIFFERENTIABLE,
    "soft_fill": {"mask": "bool", "fill": -2.0},
    "nan_rows": {"mask": "bool", "empty_is_nan": True},
    "statistics": {"keep_statistics": True, "mask": "bool"},
    **{name: LAYOUTS[name] for name in ("transposed", "offset", "packed")},
}


@cases(
    **{f"{n}_{q}": {**o, "queries": q} for n, o in _ATTENTIONS.items() for q in (3, 130)},
    **{f"long_{s}": {"queries": 2150, "keys": 2150, "upper": 0, "size": s} for s in (64, 96, 256)},
)
def attention(
    dtype,
    queries,
    keys=270,
    size=32,
    value_size=None,
    mask=None,
    sort=True,
    sinks=False,
    layout=None,
    **options,
):
    if "dropout" in options:
        lengths = {"query_noise": queries, "key_noise": keys}
        options |= {n: random_words(2, 4, size, dtype=torch.int32) for n, size in lengths.items()}
    call = Attention(
        query=laid_out(layout, 2, 4, queries, size, dtype=dtype),
        key=laid_out(layout, 2, 2, keys, size, dtype=dtype),
        value=laid_out(layout, 2, 2, keys, value_size or size, dtype=dtype),
        mask=make_mask(mask, queries, keys, dtype) if mask else None,
        sinks=randn(4, dtype=dtype) if sinks else None,
        order=[0, 2, 1, 3],
        **{"scale": size**-0.5, **options},
    )
    return dataclasses.replace(call, block_mask=sorted_tiles(call)) if mask and sort else call


@cases(
    **DIFFERENTIABLE,
    one_query={"queries": 1, "mask": "bool"},
    wide_causal={"size": 256, "upper": 0, "queries": 270},
    wide_window={"size": 256, "upper": 0, "lower": -70, "softcap": 2.0, "dropout": 0.1},
    wide_everything={"size": 256, **DIFFERENTIABLE["everything"]},
    wide_latent={"size": 192, "value_size": 128, "upper": 0},
    wide_values={"size": 64, "value_size": 256},
)
def attention_backward(dtype, queries=130, **options):
    forward = attention(dtype, queries, keep_statistics=True, **options)
    output, statistics = forward.reference()
    return AttentionBackward(
        **forward.fields_of(Attending),
        block_mask_by_keys=None
        if forward.block_mask is None
        else sorted_tiles(forward, by_keys=True),
        output=output.to(dtype),
        statistics=statistics,
        output_grad=randn(*output.shape, dtype=dtype),
    )


@cases(
    write_only={},
    rotated={"table": 80},
    half_tables={"table": 40},
    interleaved={"table": 40, "interleaved": True},
    normed={"table": 80, "normed": True, "offset": 1.0},
    from_the_end={"position": [[-3]]},
    partial={"table": 32, "rotated": 32},
    by_row={"position": [[200], [141]], "table": 80},
    rolling={"position": None, "rolls": True, "table": 40},
    several={"tokens": 5, "consecutive": True, "table": 80, "normed": True},
    several_by_row={"tokens": 2, "position": [[200, 7], [141, 142]]},
    chunk={"tokens": 66, "consecutive": True, "table": 8, "rotated": 16, "interleaved": True},
)
def cached_attention(
    dtype, tokens=1, table=None, normed=False, offset=0.0, position=((200,),), **options
):
    call = attention(dtype, queries=tokens, size=80, mask="bool")
    if table:
        options |= {name: randn(2, 1, tokens, table, dtype=dtype) for name in ("cos", "sin")}
    if normed:
        for name, eps in (("query_norm", 0.1), ("key_norm", 1e-5)):
            options[name] = Norm(weight=randn(80, dtype=dtype, scale=0.3), eps=eps, offset=offset)
    return CachedAttention(
        **call.arguments(),
        new_key=randn(2, 2, tokens, 80, dtype=dtype),
        new_value=randn(2, 2, tokens, 80, dtype=dtype),
        position=position and torch.tensor(position, device=DEVICE),
        **options,
    )


@cases(
    one_row={"batch": 1},
    rows={},
    single_slots={"page_size": 1, "batch": 1},
    unshared_writes={"unshared_writes": True},
    long_pages={"page_size": 100},
    several={"tokens": 5},
    chunk={"tokens": 66, "page_size": 1},
)
def paged_attention(dtype, batch=2, tokens=1, page_size=16, **options):
    """Pages that no row lists hold NaN."""
    keys, listed = 300, -(-300 // page_size)
    table = torch.randperm(3 * listed)[: batch * listed].view(batch, listed).to(DEVICE)
    pools = torch.full((2, 3 * listed, page_size, 2, 80), torch.nan, dtype=dtype, device=DEVICE)
    pools[:, table] = randn(2, batch, listed, page_size, 2, 80, dtype=dtype)
    places = (torch.tensor([[200], [70]])[:batch] + torch.arange(tokens)).to(DEVICE)
    mask = torch.arange(keys, device=DEVICE) <= places[:, None, :, None]
    return CachedAttention(
        query=randn(batch, 16, tokens, 80, dtype=dtype),
        key=pools[0].transpose(1, 2),
        value=pools[1].transpose(1, 2),
        page_table=table.int(),
        mask=mask,
        block_mask=BlockMask(mask=mask).reference()[0],
        order=[0, 2, 1, 3],
        **{name: randn(batch, 2, tokens, 80, dtype=dtype) for name in ("new_key", "new_value")},
        position=table.gather(1, places // page_size) * page_size + places % page_size,
        **{name: randn(batch, 1, tokens, 80, dtype=dtype) for name in ("cos", "sin")},
        **options,
    )


@cases(long={})
def paged_prompt(dtype):
    """Long enough for the kernel that gathers its pages."""
    table = torch.randperm(2100, device=DEVICE)[None].int()
    mask = torch.ones(1, 1, 2100, 2100, dtype=torch.bool, device=DEVICE).tril()
    pools = randn(2, 2100, 2, 1, 16, dtype=dtype)
    return Attention(
        query=randn(1, 10, 2100, 16, dtype=dtype),
        key=pools[0],
        value=pools[1],
        page_table=table,
        mask=mask,
        block_mask=BlockMask(mask=mask).reference()[0].int(),
        order=[0, 2, 1, 3],
    )


@cases(words={}, bytes={"kind": torch.uint8})
def checksum(dtype, kind=torch.int32):
    return Checksum(words=randn(140_002, dtype=dtype).view(kind))


@cases(small={"vocabulary": 70}, odd={"vocabulary": 9001}, drafts={"vocabulary": 70, "places": 3})
def sample(dtype, vocabulary, places=1):
    """Each row's settings leave it one token, so the kernel must agree with the reference."""
    logits = randn(7, vocabulary, dtype=dtype)
    marks = torch.randint(16, (8, vocabulary), dtype=torch.uint8, device=DEVICE)
    logits[:, [3, 40, 69]] = logits.new_tensor([20, 21, 19])
    marks[:, [3, 40, 69]] = marks.new_tensor([1, 2, 0])
    marks[:, [50, 60]], marks[3, 69] = 0, 8
    logits[5, 50], logits[6, 60] = math.nan, 21
    tables = {
        "min_lengths": [0, 0, 7, 7, 6, 0, 7, 0],
        "penalties": [1.0, 1.0, 1.0, 1.5, 1.0, 0.5, 1.5, 1.0],
        "temperatures": [0.0, 0.0, 9.0, 9.0, 9.0, 0.0, 0.0, 1.0],
        "top_ks": [0, 0, 1, 0, 0, 0, 0, 0],
        "top_ps": [1.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0, 1.0],
        "min_ps": [0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0],
        "seeds": list(range(8)),
        "last": [5] * 8,
        "stops": [0, 9, 9, 9, 7, 9, 5, 9],
        "is_marked": [0, 1, 0, 1, 1, 1, 1, 1],
        "recent": [[9] * 4] * 8,
        "texts": [[9] * 12] * 8,
        "rows": [2, 3, 4, 5, 0, 7, 1],
    }
    if places > 1:
        logits = logits.repeat_interleave(places, 0)
        tables["bases"] = [5, 5, 5, 2, 5, 4, 5, 5]
        drafts = [0, 0], [40, 7], [40, 40], [69, 69], [40, 40], [3, 3], [9, 9], [50, 50]
        tables["texts"] = [[9] * 6 + pair + [9] * 4 for pair in drafts]
    tables = {name: torch.tensor(table, device=DEVICE) for name, table in tables.items()}
    return Sample(logits=logits, marks=marks, **tables)


import kernel_cases_adapters  # noqa: E402
import kernel_cases_attention  # noqa: E402, F401
import kernel_cases_layers  # noqa: E402, F401  (It builds on the cases above.)
import kernel_cases_packed  # noqa: E402, F401
import kernel_cases_recurrent  # noqa: E402

CASES |= kernel_cases_adapters.CASES | kernel_cases_recurrent.CASES
