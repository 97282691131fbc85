"""The spellings of a write to a KV cache, and the ways in which one is nearly fused."""

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check
from numerics import DEVICE, randn
from spellings import RMS_NORMS, ROPES

norm, rope = RMS_NORMS["llama"], ROPES["halves"]
LEFTOVERS = [
    f"aten.{name}"
    for name in ("index_put", "scatter", "slice_scatter", "select_scatter", "cat", "index")
]


def rows(x):
    return torch.arange(len(x), device=x.device)


def assign(cache, at, new):
    cache[:, :, at] = new


def assign_tokens_first(cache, at, new):
    cache.transpose(1, 2)[:, at] = new.transpose(1, 2)


def assign_by_row(cache, at, new):
    cache[rows(new)[:, None], :, at + rows(new)[:, None]] = new.transpose(1, 2)


def scatter_by_row(cache, at, new):
    cache.scatter_(2, (at + rows(new)[:, None])[:, None, :, None].expand_as(new), new)


def roll(cache, at, new):
    rolled = cache.roll(-1, 2)
    rolled[:, :, torch.tensor([-1], device=cache.device)] = new
    cache.copy_(rolled)


WRITES = {
    "index_copy": lambda cache, at, new: cache.index_copy_(2, at, new),
    "assign": assign,
    "tokens_first": assign_tokens_first,
    "by_row": assign_by_row,
    "scatter": scatter_by_row,
}
SHIFTS = {"roll": roll, "append": lambda c, at, new: c.copy_(torch.cat([c[:, :, 1:], new], 2))}
# The buffers' shapes, and the keys and the values of a layer in them.
LAYOUTS = {
    "own": ([(2, 2, 12, 16)] * 2, lambda k, v: (k, v)),
    "larger": ([(3, 2, 12, 16)] * 2, lambda k, v: (k[1:], v[:2])),
    "tokens_first": ([(2, 12, 2, 16)] * 2, lambda k, v: (k.transpose(1, 2), v.transpose(1, 2))),
    "pool": ([(3, 2, 2, 2, 12, 16)], lambda pool: (pool[1, 0], pool[1, 1])),
    "interleaved": ([(2, 12, 2, 2, 16)], lambda both: both.permute(2, 0, 3, 1, 4).split(1)),
}


def step(write=assign, caches=LAYOUTS["own"][1], prepare=rope, early=None, query=None):
    def decode(q, k, v, cos, sin, first, *buffers):
        at = torch.arange(q.shape[1], device=q.device) + first
        q, k = (prepare(x.transpose(1, 2), cos, sin) for x in (q, k))
        keys, values = (cache.view(cache.shape[-4:]) for cache in caches(*buffers))
        write(keys, at, k), write(values, at, v.transpose(1, 2))
        other = early and early(values)
        output = F.scaled_dot_product_attention(
            query(keys) if query else q, keys, values, enable_gqa=True
        )
        return output if other is None else (output, other)

    return decode


def inputs(tokens=1, shapes=LAYOUTS["own"][0], batch=2, table=16):
    new = [randn(batch, tokens, heads, 16) for heads in (4, 2, 2)]
    tables = [randn(batch, 1, tokens, table) for _ in range(2)]
    return *new, *tables, torch.tensor(2, device=DEVICE), *(randn(*shape) for shape in shapes)


def assert_fused(function, *given, gone=LEFTOVERS, **options):
    compiled = check(function, *given, gone=[*gone, "ntcompile.rope", "ntcompile.norm"], **options)
    assert compiled.report.fusions == {"cache_write": 1}, compiled.reasons


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 1), (1, 3), (2, 3)])
@pytest.mark.parametrize("write", WRITES)
def test_writes(write, batch, tokens):
    assert_fused(step(WRITES[write]), *inputs(tokens, [(batch, 2, 12, 16)] * 2, batch))


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_full_window_rolls(shift):
    assert_fused(step(SHIFTS[shift]), *inputs(), inductor=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_of_a_buffer(layout):
    shapes, caches = LAYOUTS[layout]
    assert_fused(step(caches=caches), *inputs(1, shapes), inductor=True)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_norm_and_a_partial_rotation(tokens):
    def prepare(x, cos, sin):
        x = norm(x.transpose(1, 2), torch.arange(16, device=x.device).to(x.dtype) / 8).transpose(
            1, 2
        )
        return torch.cat([rope(x[..., :8], cos, sin), x[..., 8:]], -1)

    assert_fused(step(prepare=prepare), *inputs(tokens, table=8))


def test_layers_share_a_pool_that_is_never_copied():
    def layers(q, k, v, cos, sin, first, pool):
        for layer in range(3):
            q = step(caches=lambda pool, i=layer: pool[i])(
                q, k, v, cos, sin, first, pool
            ).transpose(1, 2)
        return q

    given = inputs(1, LAYOUTS["pool"][0])
    assert check(layers, *given, inductor=True).report.fusions == {"cache_write": 3}
    with torch.no_grad():
        _, (code,) = torch._inductor.utils.run_and_get_code(
            torch.compile(layers, backend="ntops"), *given
        )
    call = code[code.index("def call(") :].partition("return")[0]
    assert "empty_strided" not in call and "_fused" not in call


def test_one_graph_for_any_batch_and_any_count_of_tokens():
    backend, function = Compiled(inductor=True), step(WRITES["index_copy"])
    compiled = torch.compile(function, backend=backend)
    for batch, tokens in ((2, 3), (3, 4), (4, 5), (5, 2)):
        assert_same_function(compiled, function, *inputs(tokens, [(batch, 2, 12, 16)] * 2, batch))
    assert backend.compiles == 2 and backend.report.fusions == {"cache_write": 2}


def test_a_chunk_that_crosses_a_tile_is_no_new_graph():
    def chunk(q, k, v, keys, values, visible):
        at = torch.arange(q.shape[2], device=q.device)
        keys[:, :, at], values[:, :, at] = k, v
        return F.scaled_dot_product_attention(q, keys, values, visible)

    compiled = torch.compile(chunk, backend=(backend := Compiled(inductor=True)), dynamic=True)
    for tokens in (5, 70):
        tensors = [randn(1, 2, count, 16) for count in (tokens, tokens, tokens, 90, 90)]
        assert_same_function(compiled, chunk, *tensors, randn(tokens, 90) > -1)
    assert backend.compiles == 1 and backend.report.fusions == {"cache_write": 1}


def write_reversed_rows(cache, at, new):
    cache[rows(new).flip(0)[:, None], :, at] = new.transpose(1, 2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (step(early=lambda v: v.mean(2)), "another reader"),
        (step(query=lambda keys: keys[:, :, 2:3]), "another reader"),
        (step(write_reversed_rows), "another order"),
        (step(lambda cache, at, new: cache.index_add_(2, at, new)), "adds to the cache"),
        (step(lambda cache, at, new: cache[:, :, 4:].index_copy_(2, at, new)), "another part"),
        (step(caches=lambda k, v: (k[:, :, :8], k[:, :, 4:])), "may overlap"),
        (step(caches=lambda k, v: (k.clone(), v.clone())), "not written in place"),
    ],
    ids=["read_early", "read_as_the_query", "rows", "sum", "part", "overlap", "copy"],
)
def test_a_near_miss(function, reason):
    assert not check(function, *inputs(), declined=reason).report.fusions["cache_write"]
