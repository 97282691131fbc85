"""The kernel that keeps no running maximum, on sweeps that are cut short."""

import dataclasses
import math
import random

import pytest
import torch
from kernel_cases import laid_out
from numerics import DEVICE, assert_within_promise, in_float64, randn

from ntcompile.lowerings.attention import long_prefill
from ntcompile.ops import Attention, BlockMask
from ntcompile.runtime import plans
from ntcompile.runtime.device import device_info

GPU = dataclasses.replace(device_info(torch.device(DEVICE)), num_sms=2)
pytestmark = pytest.mark.skipif(not GPU.has_wgmma, reason="needs wgmma")
# In neither the first block of the later queries, nor a partial one.
MIDDLE = 100


@pytest.fixture(autouse=True)
def short_sweeps(monkeypatch):
    monkeypatch.setattr(long_prefill, "_BREAK_EVEN_KEYS", 100)


def attention(queries=300, keys=300, size=32, value_size=None, batch=1, layout=None, **options):
    dtype = options.pop("dtype", torch.bfloat16)
    return Attention(
        query=laid_out(layout, batch, 2 * batch, queries, size, dtype=dtype),
        key=laid_out(layout, batch, batch, keys, size, dtype=dtype),
        value=laid_out(layout, batch, batch, keys, value_size or size, dtype=dtype),
        order=[0, 2, 1, 3],
        **options,
    )


def with_scores(positions, score, **options):
    """A call in which every query gives the keys at `positions` about that `score`."""
    call = attention(scale=0.25, **options)
    call.query[..., 0] = 4
    call.key[..., 0] = 0
    call.key[:, :, positions, 0] = score
    return call


def check(call, kernel="ntops_long_attention"):
    plan, inputs = next(plans(GPU, call)), []
    call.map(inputs.append)
    assert plan.launches[-1].kernel.name == kernel
    actual = plan.load(inputs[0].device)(inputs)[0]
    eager, exact = call.reference()[0], call.map(in_float64).reference()[0]
    assert_within_promise(actual, eager.to(actual.dtype), exact)


@pytest.mark.parametrize(
    "options",
    [
        {"keys": 320},
        {"upper": 0, "batch": 2, "layout": "packed"},
        {"upper": 0, "from_end": True, "keys": 450, "size": 128},
        {"upper": 0, "lower": -260, "queries": 520, "keys": 520, "size": 64},
        {"upper": 0, "from_end": True, "queries": 450},
        {"upper": 0, "from_end": True, "queries": 450, "empty_is_nan": True},
        {"size": 80, "value_size": 24, "scale": -0.3},
        {"upper": 0, "softcap": 2.0, "size": 256},
    ],
    ids=str,
)
def test_bands_and_sizes(options):
    check(attention(**options))


@pytest.mark.parametrize("score", [20, 62, 70, 87, 200, 1e4, math.inf, math.nan])
def test_a_score_far_above_the_shift(score):
    check(with_scores(MIDDLE, score, upper=0))


@pytest.mark.parametrize("score", [5, 10.9, 11.3, 200])
def test_a_weight_near_the_end_of_float16(score):
    check(with_scores(MIDDLE, score, upper=0, dtype=torch.float16))


def masked(call, texts, window=None, kind="bool"):
    """The keys are these texts end to end, and then padding. The queries are the last of them."""
    queries, keys = call.query.shape[2], call.key.shape[2]
    owners = torch.arange(len(texts)).repeat_interleave(torch.tensor(texts))
    owners = torch.nn.functional.pad(owners, (0, keys - len(owners)), value=-1)
    visible = ((owners[:, None] == owners) & (owners >= 0)).tril().triu(-(window or keys))
    mask = visible[None, None, -queries:].to(DEVICE)
    if kind != "bool":
        mask = torch.where(mask, 0, torch.finfo(call.key.dtype).min).to(call.key.dtype)
    return dataclasses.replace(call, mask=mask, block_mask=BlockMask(mask=mask).run()[0])


def paged(call, page_size):
    """Pages that no row lists hold NaN."""
    count = call.key.shape[2] // page_size
    table = torch.randperm(2 * count, device=DEVICE)[None, :count]
    pools = {}
    for name in ("key", "value"):
        pages = getattr(call, name)[0].unflatten(1, (count, page_size)).transpose(0, 1)
        pools[name] = pages.new_full((2 * count, *pages.shape[1:]), math.nan)
        pools[name][table[0]] = pages
    return dataclasses.replace(call, **pools, page_table=table.int())


@pytest.mark.parametrize(
    "options",
    [
        {"texts": [448]},
        {"texts": [20, 350, 40]},
        {"texts": [448], "window": 260},
        {"texts": [400], "kind": "min"},
    ],
    ids=str,
)
def test_a_mask_in_blocks(options):
    check(masked(attention(queries=300, keys=448), **options))


@pytest.mark.parametrize(("page_size", "dtype"), [(1, torch.float16), (16, torch.bfloat16)])
def test_a_prompt_in_pages_with_a_score_far_above_the_shift(page_size, dtype):
    check(paged(masked(with_scores(MIDDLE, 200, keys=448, dtype=dtype), [430]), page_size))


def test_many_scores_whose_sum_overflows():
    check(with_scores(slice(64, 256), 84))


@pytest.mark.parametrize("anchor", [-300, -math.inf])
@pytest.mark.parametrize("others", [0, -200])
def test_a_shift_far_below_the_scores(anchor, others):
    call = with_scores(slice(None), anchor, sinks=others + randn(2, dtype=torch.bfloat16))
    call.key[:, :, 64:256, 0] = others
    check(call)


@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_values_near_the_ends_of_their_range(magnitude):
    call = with_scores(MIDDLE, 40)
    call.value *= magnitude
    check(call)


@pytest.mark.parametrize("sink", [0, 60, 90])
def test_a_sink_beside_a_large_sum(sink):
    check(with_scores(MIDDLE, 58, sinks=sink + randn(2, dtype=torch.bfloat16)))


@pytest.mark.parametrize(
    "options",
    [
        {"keep_statistics": True},
        {"layout": "offset"},
        {"layout": "transposed"},
        {"size": 20},
        {"upper": 0, "lower": -90},
    ],
    ids=str,
)
def test_other_calls_keep_the_online_softmax(options):
    check(attention(queries=130, keys=130, **options), "ntops_attention")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_calls(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    call = attention(
        queries=draw.randint(128, 900),
        keys=draw.randint(128, 900),
        size=draw.choice([64, 128]),
        upper=draw.choice([None, 0, 70]),
        lower=draw.choice([None, None, -330]),
        from_end=draw.random() < 0.5,
        scale=draw.choice([0.1, 1.0, 4.0, 12.0]),
        dtype=draw.choice([torch.bfloat16, torch.float16]),
    )
    queries, keys = call.query.shape[2], call.key.shape[2]
    if keys >= queries and draw.random() < 0.7:
        ends = sorted(draw.sample(range(1, keys + 1), draw.randint(1, 3)))
        texts = [end - start for start, end in zip([0, *ends], ends)]
        call = dataclasses.replace(call, lower=None, upper=None)
        call = masked(call, texts, draw.choice([None, 300]), draw.choice(["bool", "min"]))
        call = paged(call, 1) if draw.random() < 0.5 else call
    check(call)
