"""Calls for the formats that checkpoints are loaded into, and for inputs that are rounded."""

from dataclasses import replace

import torch
from kernel_cases import cases, experts, gemm, quantised, random_words
from numerics import DEVICE, randn

from ntcompile.loading.packing import affine, codebook_of, codes_of, count_of
from ntcompile.ops import Dequantize, Round
from ntcompile.ops.experts import ExpertInput
from ntcompile.ops.gemm.codebooks import BITSANDBYTES_VALUES, E2M1, Blockwise
from ntcompile.ops.gemm.epilogues import Activate
from ntcompile.ops.gemm.rounding import Rounding
from ntcompile.ops.gemm.scales import Exponents
from ntcompile.ops.gemm.weights import Weight
from ntcompile.ops.parts import flatten, map_operands, unflatten


def packed(kind, n, k, dtype):
    """A weight of that format, with elements of about `k ** -0.5`."""
    unit, nibbles = k**-0.5, random_words(n, k) % 16
    if kind == "fp8_blocks":
        return quantised(kind, n, k, dtype)
    if kind.startswith("int4"):
        shape = n, count_of(group := int(kind.rpartition("_")[2]), k)
        zeros = 8 if group == 32 and kind != "int4_zeros_32" else random_words(*shape) % 16
        scales = randn(*shape, dtype=torch.float16, scale=unit / 6)
        return affine(codes_of(nibbles.__getitem__, (n, k), 4, group), zeros, scales, 1, group)
    if kind in ("nf4", "nested"):
        codes = codebook_of(nibbles.__getitem__, (n, k), BITSANDBYTES_VALUES["nf4"])
        blocks = count_of(64, n * k)
        stored = [randn(blocks, scale=unit)]
        if kind == "nested":
            table, factors = torch.linspace(-1, 1, 256).to(DEVICE), randn(count_of(256, blocks))
            stored = [random_words(blocks), table, factors * unit, randn(1, scale=unit)]
        return Blockwise.of(codes, (n, k), 64, torch.reshape, *stored)
    codes = codebook_of(nibbles.__getitem__, (n, k), E2M1)
    if kind == "mxfp4":
        return Exponents(codes, "mul", random_words(n, k // 32) % 3 + 120, 1, 32)
    scales = randn(n, k // 16, scale=50).to(torch.float8_e4m3fn)
    return affine(affine(codes, 0, scales, 1, 16), 0, randn(1, 1, scale=unit / 150), 0, 0)


def with_weights(call, kind, dtype):
    def one(weight):
        if not isinstance(weight, Weight):
            return weight
        *stack, n, k = weight.shape
        if not stack:
            return packed(kind, n, k, dtype)
        operands, texts = zip(*(flatten(packed(kind, n, k, dtype)) for _ in range(*stack)))
        return unflatten(list(map(torch.stack, zip(*operands))), texts[0])

    return map_operands(call, one, Weight)


KINDS = {
    "int4_128": {"columns": (70, 33), "offset": 0.0},
    "int4_64": {"columns": (70,), "residual": True},
    "int4_32": {"gate": (Activate("silu"),), "width": 1120},
    "int4_zeros_32": {"columns": (70,), "width": 1120},
    "int4_24": {"width": 1100},
    "nf4": {"width": 1120, "rank": 12},
    "nested": {"columns": (128,), "bias": True},
    "mxfp4": {"offset": 0.0, "norm": "layer"},
    "nvfp4": {"columns": (70,), "residual": True},
}
_BY_GROUP = Rounding(is_float=True, group=128)


@cases(
    **{kind: {"kind": kind} for kind in ("int4_64", "nvfp4")}, nested={"kind": "nested", "k": 101}
)
def packed_dequantize(dtype, kind, k=1152):
    return Dequantize(weight=packed(kind, 41, k, dtype), dtype=dtype)


@cases(
    **{
        f"{n}_{r}": {**o, "rows": r, "kind": n}
        for n, o in KINDS.items()
        for r in (1, 2, 5, 20, 40, 130)
    },
    **{
        f"{n}_rounds": {"rows": 1, "kind": n, "columns": (5501,), "width": 1920}
        for n in ("int4_128", "nested", "nvfp4")
    },
    **{
        f"rounded_{r}": {"rows": r, "kind": "fp8_blocks", "rounding": _BY_GROUP}
        for r in (1, 2, 5, 40)
    },
    rounded_after_a_norm={"rows": 1, "kind": "fp8_blocks", "rounding": _BY_GROUP, "offset": 0.0},
)
def packed_gemm(dtype, kind, rounding=None, width=1152, **options):
    return replace(
        with_weights(gemm(dtype, width=width, **options), kind, dtype), rounding=rounding
    )


@cases(
    **{
        f"{n}_{t}": {"kind": n, "tokens": t}
        for n in ("int4_zeros_32", "nested", "nvfp4")
        for t in (1, 9)
    },
    **{
        f"mxfp4_{t}": {"kind": "mxfp4", "tokens": t, "gate_parity": 0, "bias": True} for t in (1, 9)
    },
    **{f"rounded_{t}": {"kind": "fp8_blocks", "tokens": t, "rounding": _BY_GROUP} for t in (1, 9)},
)
def packed_experts(dtype, kind, rounding=None, **options):
    call = with_weights(experts(dtype, sizes=(192, 96), **options), kind, dtype)
    return replace(call, down_input=ExpertInput(rounding))


@cases(
    few={"tokens": 1, "is_float": True},
    many={"tokens": 9, "is_float": False},
    reordered={"tokens": 2, "is_float": False, "is_reordered": True},
    one_for_all={"tokens": 1, "is_float": True, "scales": 1},
)
def experts_with_stored_scales(dtype, is_float, scales=None, **options):
    call = experts(dtype, sizes=(192, 96), **options)
    shape = scales or call.down.shape[0], 1
    zero = None if is_float else randn(*shape, scale=9).round()
    rounding = Rounding(is_float=is_float, scale=randn(*shape).abs() / 9 + 0.02, zero=zero)
    return replace(call, up_input=replace(call.up_input, rounding=rounding))


@cases(
    fp8_rows={"is_float": True},
    fp8_powers={"is_float": True, "group": 64, "power_of_two": True},
    int8_rows={"is_float": False, "is_symmetric": False},
    int8_stored={"is_float": False, "stored": 1},
    int8_stored_by_row={"is_float": False, "stored": 5},
)
def round_input(dtype, stored=0, **options):
    x = randn(5, 700, dtype=dtype)
    x[1], x[2, 3] = 0, 300
    if stored:
        options["scale"] = randn(stored, 1).abs() / 50 + 0.02
        options["zero"] = randn(stored, 1, scale=9).round()
    return Round(x=x, rounding=Rounding(**options))
