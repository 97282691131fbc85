"""Each row of the tables serves some call, and computes it right with exactly its tiles."""

import dataclasses
import itertools
import runpy

import pytest
import torch
from kernel_cases import experts, gemm
from kernel_cases_packed import packed_experts
from numerics import DEVICE, assert_within_promise, in_float64
from processes import ROOT, run

from ntcompile.lowerings.tiles import Row, rows_of, sm_90
from ntcompile.ops.gemm.epilogues import Activate
from ntcompile.runtime import plans
from ntcompile.runtime.device import device_info

BF16 = torch.bfloat16
# With one SM, a small weight reaches the rows that a large one does on a real GPU.
GPU = dataclasses.replace(device_info(torch.device(DEVICE)), num_sms=1, is_coarse=False)
TABLES = list(filter(str.isupper, vars(sm_90)))


def is_wide(table, row):
    """Wide experts take the interpreter many programs."""
    return table == "EXPERTS_DOWN" and "row_loads" in row.conditions


ROWS = [
    pytest.param(table, index, marks=[pytest.mark.slow] * is_wide(table, row))
    for table in TABLES
    for index, row in enumerate(rows_of(GPU.arch, table))
]
# For each table of a matmul: the rows of x, the formats, and the widths to try.
CALLS = {
    "DENSE": ((1, 2), [None], (520, 1096, 2056, 4096, 4104)),
    "DENSE_TRANSPOSED": ((1,), [None], (1096,)),
    "DECODED": ((2, 1), ["nibbles", "halves", "words_across", "int8"], (384, 16512)),
    "SCALED_SUMS": ((1,), ["nibbles_wide", "int8"], (768, 8448)),
    "DENSE_DOT": ((5, 17), [None], (520, 1096, 4104, 8200)),
    "OTHER_DOT": ((5,), [None], (520, 4104)),
    "TALL_DOT": ((40, 70), [None], (528,)),
    "DECODED_DOT": ((5,), ["int8", "nibbles"], (384, 4224, 8448)),
    "SCALED_DOT": ((5, 9), ["nibbles_wide"], (768,)),
    "SPLIT": ((20, 40, 70), [None, "nibbles_wide"], (1152, 8448)),
}


def matmuls(table, conditions):
    """Those that may meet the conditions, the smallest first."""
    counts, formats, widths = CALLS[table]
    words = conditions.split()

    def tried(flag):
        return [True] if flag in words else [False] if f"!{flag}" in words else [False, True]

    transposed = "TRANSPOSED" in table or "transposed" in words or table == "OTHER_DOT"
    sizes = sorted(itertools.product((1, 9, 17, 25, 33, 49, 64, 81, 151), widths), key=sum)
    flags = itertools.product(counts, formats, tried("gated"), tried("normed"), tried("busy"))
    for (n, width), (rows, codes, gated, normed, busy) in itertools.product(sizes, flags):
        call = gemm(
            # In 16 bits, one row would scale its sums.
            torch.float32 if (table, rows) == ("DECODED", 1) else BF16,
            rows,
            columns=(n,),
            width=width,
            codes=codes,
            layout="transposed" if transposed else None,
            gate=(Activate("silu"),) * gated,
            offset=0.0 if normed and (rows <= 2 or table == "DENSE_DOT") else None,
            norm="sandwich" if "after_norm" in words else "rms",
            rank=4 * (busy and gated),
        )
        yield call.map(by_columns) if transposed and codes == "int8" else call


def by_columns(tensor):
    return tensor.T.contiguous().T if tensor.dtype == torch.int8 else tensor


def mixtures():
    layouts = [{}, {"layout": "transposed"}, {"codes": "nibbles"}]
    sizes = [(56, 40), (264, 40), (512, 8), (8, 512), (8, 1544)]
    for size, layout, gated, tokens in itertools.product(sizes, layouts, (True, False), (1, 2)):
        yield experts(BF16, tokens, gated, **layout, **{} if "codes" in layout else {"sizes": size})
    yield packed_experts(BF16, "mxfp4", tokens=1, gate_parity=0)


@pytest.mark.parametrize(("table", "index"), ROWS)
def test_a_row_is_reached_and_right(table, index, monkeypatch):
    if table in ("SCALED_DOT", "TALL_DOT", "SPLIT") and not GPU.has_wgmma:
        pytest.skip("needs wgmma")
    gpu = dataclasses.replace(GPU, num_sms=2) if table == "SPLIT" else GPU
    row, serves, used = rows_of(GPU.arch, table)[index], Row.serves, []

    def recording(other, facts):
        used.append(other is row and serves(other, facts))
        return serves(other, facts)

    monkeypatch.setattr(Row, "serves", recording)
    for call in matmuls(table, row.conditions) if table in CALLS else mixtures():
        used.clear()
        plan = next((plan for plan in plans(gpu, call) if plan.reason is None), None)
        if plan is not None and any(used):
            break
    assert any(used)
    actual, *_ = plan.load(call.x.device)(call.operands)
    with torch.autocast(DEVICE, BF16, enabled=call.dtype == BF16):
        eager = call.reference()[0].to(call.dtype)
    assert_within_promise(actual, eager, call.map(in_float64).reference()[0])


@pytest.mark.slow
def test_the_script_writes_tables_of_the_same_rows(tmp_path):
    tiny = "--models Qwen2.5-0.5B --formats int8 --rows 1 --layers 1 --moves 1 --shrink 16"
    printed, _ = run(ROOT / "benchmarks/tiles.py", written := tmp_path / "sm_0.py", *tiny.split())
    assert "SCALED_SUMS, otherwise: timing 1 layers" in printed
    tables = runpy.run_path(written)
    assert tables["DENSE"] == sm_90.DENSE
    lines = zip(tables["SCALED_SUMS"].split("\n"), sm_90.SCALED_SUMS.split("\n"), strict=True)
    assert all(new.split("|")[0] == old.split("|")[0] for new, old in lines)
