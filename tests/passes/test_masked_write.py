"""A write under a mask that needs no count of the mask."""

import pytest
import torch
from compiled import check
from numerics import DEVICE, randn


def written(x, mask, values):
    (y := x * 2)[mask] = values
    return y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("masked", "row"), [(2, (4,)), (1, (4,)), (1, (3, 1)), (1, (3, 4))])
def test_one_row_for_all_is_a_where(masked, row, dynamic):
    x = randn(3, 5, 4).transpose(0, 1)
    mask = randn(*x.shape[:masked]) > 0
    check(written, x, mask, randn(*row), gone=["aten.index_put"], dynamic=dynamic)


def test_a_row_for_each_and_a_sum_stay():
    def summed(x, mask, row):
        return x.index_put((mask,), row, accumulate=True)

    mask = torch.tensor([True, False, True], device=DEVICE)
    for function, values in ((written, randn(2, 4)), (summed, randn(4))):
        assert check(function, randn(3, 4), mask, values).calls["aten.index_put"] == 1
