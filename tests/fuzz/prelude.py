import functools  # noqa: F401
import math  # noqa: F401
import types

import torch
import torch.nn.functional as F
from torch.utils import checkpoint

import ntcompile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The float64 reference replaces these three. STORED stays, so that it reads the same numbers.
DTYPE, WIDE, HALF = torch.float32, torch.float32, torch.bfloat16
STORED = torch.float32
# Numbers that a program reads as a module reads its attributes.
settings = types.SimpleNamespace()


def randn(seed, *shape, scale=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values * scale).to(STORED).to(DEVICE, DTYPE)


def integers(seed, *shape):
    """Products of these are exact, so no rounding decides a count."""
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE, DTYPE)


def words(seed, *shape, dtype=torch.uint8):
    """Any bits."""
    shape, generator = (
        (*shape[:-1], shape[-1] * dtype.itemsize),
        torch.Generator().manual_seed(seed),
    )
    return torch.randint(256, shape, generator=generator).to(DEVICE, torch.uint8).view(dtype)


def arange(n):
    return torch.arange(n, device=DEVICE)


def grouped_mm(rows, stack, offsets):
    # Rows past the last offset would be left as they were allocated.
    assert torch.compiler.is_compiling() or offsets[-1] == len(rows)
    if rows.dtype != torch.float64:
        return F.grouped_mm(rows, stack, offs=offsets)
    ids = (arange(len(rows))[:, None] >= offsets[:-1]).sum(1)
    return (rows[:, None] @ stack[ids])[:, 0]


def poison(view, value):
    view.fill_(value)


def saving(word):
    """A selective checkpoint's contexts, which save the operators with `word` in their names."""
    return checkpoint.create_selective_checkpoint_contexts(lambda _, op, *a, **k: word in str(op))


def gradients(outputs, inputs):
    ends = [output for output in outputs if output.requires_grad]
    seeds = [integers(i, *end.shape).to(end.dtype) for i, end in enumerate(ends)]
    return torch.autograd.grad(ends, inputs, seeds, allow_unused=True) if inputs else ()


def users_pattern():
    def formula(x, y):
        return torch.tanh(x * 0.5 + y) * x - x.mean(-1, keepdim=True)

    return ntcompile.Pattern("mine", formula, formula, [torch.ones(2, 4, 8, dtype=STORED)] * 2)
