"""The check of memory accesses under which all other tests run in the interpreter."""

import pytest
import torch
import triton.language as tl

from ntcompile._compat.triton_interpreter import interpret


def load(data, start, stop):
    lanes = tl.arange(0, 16)
    tl.load(data + start + lanes, start + lanes < stop)


def store(data, start, stop):
    lanes = tl.arange(0, 16)
    tl.store(data + start + lanes, 1, start + lanes < stop)


def add(data, start, stop):
    lanes = tl.arange(0, 16)
    tl.atomic_add(data + start + lanes, 1, start + lanes < stop)


@pytest.mark.parametrize("access", [load, store, add])
@pytest.mark.parametrize("start, stop", [(-1, 8), (0, 9)])
def test_one_element_outside_an_operand_is_an_error(access, start, stop):
    data = torch.zeros(32, dtype=torch.int32)[8:16]
    interpret(access, 1, [(data, "*i32"), (0, "i32"), (8, "i32")])
    with pytest.raises(Exception, match="1 addresses are outside"):
        interpret(access, 1, [(data, "*i32"), (start, "i32"), (stop, "i32")])
