"""A new weight format or epilogue is one class, and works with every other part."""

import dataclasses
from typing import Any

import ninetoothed.language as ntl
import pytest
import torch
from kernel_cases import CASES, gemm, matmul_nnz
from numerics import DEVICE, assert_within_promise, in_float64

from ntcompile.ops.gemm.epilogues import Activate, Epilogue, Multiply
from ntcompile.ops.gemm.weights import Weight
from ntcompile.ops.parts import map_operands
from ntcompile.runtime.candidates import plans
from ntcompile.runtime.device import device_info

SHORT, TALL = {"columns": (104,)}, {"columns": (5512,), "width": 1920}


@dataclasses.dataclass(frozen=True)
class TwoCodesInAByte(Weight):
    codes: Any
    scale: float

    @property
    def shape(self):
        return len(self.codes), 2 * self.codes.shape[1]

    def reference(self):
        return (
            torch.stack([self.codes & 15, self.codes >> 4 & 15], -1).flatten(1) - 8
        ) * self.scale

    def bound(self, bind, config):
        return dataclasses.replace(self, codes=bind(self.codes, columns=2))

    def load(self, step):
        return self.codes[step]

    def decode(self, tile, step, config):
        return ntl.cast(ntl.interleave(tile & 15, tile >> 4 & 15) - 8, ntl.float32) * self.scale


@dataclasses.dataclass(frozen=True)
class AtLeast(Epilogue):
    floor: Any

    def reference(self, values):
        return values.maximum(self.floor)

    def apply(self, values):
        return ntl.maximum(values, self.floor)


def assert_right(call):
    with torch.autocast(DEVICE, torch.bfloat16):
        eager = call.reference()[0].bfloat16()
    assert_within_promise(call.run(force=True)[0], eager, call.map(in_float64).reference()[0])


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_with_a_prologue_a_gate_and_a_residual(rows):
    def packed(dense):
        if not isinstance(dense, Weight):
            return dense
        n, k = dense.matrix.shape
        codes = torch.randint(-128, 128, (n, k // 2), dtype=torch.int8, device=DEVICE)
        return TwoCodesInAByte(codes, 2.0**-7)

    floor = AtLeast(torch.linspace(-1, 1, 100, device=DEVICE))
    call = gemm(torch.bfloat16, rows, gate=(floor,), bias=True, residual=True, offset=0.0)
    assert_right(map_operands(call, packed, Weight))


@pytest.mark.parametrize("sizes", [(130, 70, 50), (1300, 1416, 72)], ids=["tiled", "persistent"])
def test_the_product_with_counts_shares_the_epilogues(sizes):
    call = matmul_nnz(torch.bfloat16, sizes, bias=True)
    floor = AtLeast(torch.linspace(-1, 1, sizes[0], device=DEVICE)[:, None])
    assert_right(dataclasses.replace(call, epilogue=(*call.epilogue, floor, Multiply(3.0))))


@pytest.mark.parametrize(
    ("rows", "sizes"), [(1, SHORT), (5, SHORT), (1, TALL)], ids=["one", "five", "rounds"]
)
@pytest.mark.parametrize("codes", ["int8", "tile_packed_wide", "words"])
def test_an_infinity_keeps_its_sign_where_scales_go_on_sums(codes, rows, sizes):
    call = gemm(torch.bfloat16, rows, codes=codes, **sizes)
    call.x[0, 700] = torch.inf
    call = dataclasses.replace(call, projections=(call.projections[0].then(Activate("relu")),))
    expected = call.reference()[0]
    assert (expected[0] == 0).any() and expected[0].isinf().any()
    torch.testing.assert_close(
        call.run(force=True)[0].float(), expected, rtol=0.02, atol=0.02, equal_nan=True
    )


@pytest.mark.parametrize("case", [case for case in CASES if case.endswith("_rounds")])
def test_a_tall_weight_of_nibbles_is_taken_in_rounds(case):
    call = CASES[case](torch.bfloat16)
    (launch,) = next(plans(device_info(call.x.device), call)).launches
    assert launch.config.rounds > 1


@pytest.mark.parametrize("power", [-120, -75, -68, -60, 36, 42, 120])
@pytest.mark.parametrize("codes", ["int8", "tile_packed_wide"])
def test_codes_that_are_read_as_subnormals_take_any_x(codes, power):
    call = gemm(torch.bfloat16, 1, codes=codes, **SHORT)
    call.x[0, 1::2] = -call.x[0, ::2]  # No plain sum tells how small they are.
    assert_right(dataclasses.replace(call, x=call.x * 2.0**power))


def test_a_host_that_flushes_subnormals():
    torch.set_flush_denormal(True)
    try:
        assert_right(gemm(torch.bfloat16, 1, codes="words", **SHORT))
    finally:
        torch.set_flush_denormal(False)
