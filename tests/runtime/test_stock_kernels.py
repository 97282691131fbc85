"""Kernels that users make with stock NineToothed, beside ours."""

import importlib

import ninetoothed
import ninetoothed.language as ntl
import pytest
import torch
import triton
from numerics import DTYPES, randn

import ntcompile.lowerings  # noqa: F401
from ntcompile._compat.ninetoothed import Generator
from ntcompile._compat.triton import interpreting_stock_kernels
from ntcompile.ops import Norm, Normalize


def in_blocks(x, y, output, block=ninetoothed.block_size(upper_bound=64)):  # noqa: B008
    return x.tile((block,)), y.tile((block,)), output.tile((block,))


def leaky_product(x, y, output):
    output = ntl.where(x < 0, x * 0.5, x) * y + 1  # noqa: F841


def in_rows(x, output):
    rows = x.tile((1, 16)).tile((1, -1))
    rows.dtype = rows.dtype.squeeze(0)
    return rows, output.tile((1, 1))


def row_sum(x, output):
    total = ntl.zeros((1, 1), ntl.float32)
    for index in range(x.shape[0]):
        total += ntl.sum(x[index], 1)[:, None]
    output = total  # noqa: F841


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_tuned_kernel_computes_in_its_dtype(dtype):
    x, y, output = (randn(100, dtype=dtype) for _ in range(3))
    with interpreting_stock_kernels():
        tensors = [ninetoothed.Tensor(1) for _ in range(3)]
        ninetoothed.make(in_blocks, leaky_product, tensors)(x, y, output)
    exact = torch.where(x < 0, x * 0.5, x).double() * y + 1
    rounding = torch.finfo(dtype).eps
    torch.testing.assert_close(output.double(), exact, atol=rounding, rtol=2 * rounding)


def test_a_kernel_loops_to_a_run_time_bound():
    x, output = randn(3, 40).mul(2).round().bfloat16(), randn(3, 1)
    with interpreting_stock_kernels():
        tensors = ninetoothed.Tensor(2, other=0), ninetoothed.Tensor(2)
        ninetoothed.make(in_rows, row_sum, tensors, num_stages=2)(x, output)
    assert torch.equal(output, x.float().sum(1, keepdim=True))


def library_state():
    names = ("generation", "utils", "make", "jit", "aot")
    owners = [importlib.import_module(f"ninetoothed.{name}") for name in names]
    owners += [owners[0].CodeGenerator, triton.runtime.driver]
    return [dict(vars(owner)) for owner in owners]


def test_no_other_thread_could_see_us_generate(monkeypatch):
    if torch.cuda.is_available():  # The driver starts when it is first used.
        triton.runtime.driver.active.get_current_device()
    before, during = library_state(), []
    monkeypatch.setattr(Generator, "_generate_autotune", lambda *_: during.append(library_state()))
    Normalize(x=randn(2, 307), norm=Norm(eps=1e-6, dtype=torch.float32), order=[0, 1]).run()
    with interpreting_stock_kernels():
        pass
    assert during == [before] and library_state() == before
