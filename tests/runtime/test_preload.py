"""Which products load their weights while the kernels before them still run."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from compiled import preloading
from numerics import randn

from ntcompile.lowerings import extern

BF16 = {"dtype": torch.bfloat16}


def parameters(*shapes):
    return [torch.nn.Parameter(randn(*shape, scale=0.1, **BF16)) for shape in shapes]


@torch.no_grad()
def preloads(function, *weights, **options):
    compiled = torch.compile(function, backend="ntops", options=options)
    return preloading(compiled, randn(1, 32, **BF16), *weights)


def layers(x, *weights):
    for weight in weights:
        x = F.linear(x, weight).sin()
    return x


@pytest.mark.parametrize("cpp_wrapper", [False, True])
def test_all_but_the_first(cpp_wrapper):
    weights = parameters(*[(32, 32)] * 3)
    assert preloads(layers, *weights, cpp_wrapper=cpp_wrapper) == [False, True, True]


def test_only_static_inputs():
    first, second, third = parameters(*[(32, 32)] * 3)
    assert preloads(layers, first, second.detach().clone(), third) == [False, False, True]


def test_not_a_weight_that_the_graph_writes():
    def update(x, first, second, third):
        y = layers(x, first, second, third)
        third.mul_(2)
        return y

    assert preloads(update, *parameters(*[(32, 32)] * 3)) == [False, True, False]


def overwritten(x, first, second):
    hidden = F.linear(x, first)
    hidden.copy_(x)
    return F.linear(hidden, second)


def test_a_product_that_inductor_removes_is_no_barrier():
    assert preloads(overwritten, *parameters((32, 32), (32, 32))) == [False]


@triton.jit
def fill_late(weight, fill, size: tl.constexpr):
    """Any library's kernel may let the next one start before it writes."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.inline_asm_elementwise("nanosleep.u32 200000; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    for start in range(tl.program_id(0) * size, (tl.program_id(0) + 1) * size, 1024):
        tl.store(weight + start + tl.arange(0, 1024), tl.load(fill))


@torch.no_grad()
def stale_results():
    """How often a product misses the write to its weight that comes just before the call."""
    first, second = parameters((2048, 2048), (2048, 2048))
    compiled = torch.compile(overwritten, backend="ntops", options={"fx_graph_cache": False})
    x, graph = torch.ones(1, 2048, **BF16, device="cuda"), torch.cuda.CUDAGraph()
    fill = torch.zeros((), **BF16, device="cuda")

    def call():
        fill_late[(64,)](second, fill, second.numel() // 64)
        return compiled(x, first, second)

    call()
    with torch.cuda.graph(graph):
        result = call()
    stale = 0
    for value in range(1, 21):
        fill.fill_(value)
        graph.replay()
        stale += not result.eq(2048 * value).all()
    return stale


@pytest.mark.gpu
@pytest.mark.parametrize("forced", [False, True])
def test_the_race_is_lost_only_if_preloading_is_forced(forced, monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs PDL")
    if forced:
        monkeypatch.setattr(extern, "may_preload", lambda *_: True)
    assert (stale_results() > 0) == forced
