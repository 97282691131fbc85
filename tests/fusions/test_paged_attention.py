"""The spellings of attention over a pool of pages, and the ways in which one is nearly fused."""

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check
from numerics import DEVICE, randn
from spellings import ROPES

PAGES, PAGE = 17, 4
rope = ROPES["halves"]
LEFTOVERS = ["aten.index_put", "aten.clone", "aten.cat", "ntcompile.rope"]

# The buffers' shapes, and the two pools in them as [pages, page size, heads, size].
LAYOUTS = {
    "tokens_first": ([(PAGES, PAGE, 2, 16)] * 2, lambda k, v: (k, v)),
    "heads_first": (
        [(PAGES, 2, PAGE, 16)] * 2,
        lambda k, v: (k.transpose(1, 2), v.transpose(1, 2)),
    ),
    "heads_outside": ([(2, PAGES, PAGE, 16)] * 2, lambda *kv: [x.movedim(0, 2) for x in kv]),
    "one_buffer": ([(2, PAGES, PAGE, 2, 16)], lambda both: (both[0], both[1])),
    "interleaved": ([(PAGES, 2, PAGE, 2, 16)], lambda both: (both[:, 0], both[:, 1])),
}


def places(table):
    return torch.arange(table.shape[1] * PAGE, device=table.device)


READS = {
    "index": lambda pool, table: pool[table].flatten(1, 2),
    "index_select": lambda pool, table: pool.index_select(0, table.flatten()).view(
        len(table), -1, 2, 16
    ),
    "heads_first": lambda pool, table: (
        pool.transpose(1, 2)[table].transpose(1, 2).flatten(2, 3).transpose(1, 2)
    ),
    "slots": lambda pool, table: pool.view(-1, 2, 16)[
        table[:, places(table) // PAGE] * PAGE + places(table) % PAGE
    ],
    "two_indices": lambda pool, table: pool[table[:, places(table) // PAGE], places(table) % PAGE],
    "cut": lambda pool, table: pool[table].flatten(1, 2)[:, :-2],
}


def write_page(pool, slots, new):
    pool[slots // PAGE, slots % PAGE] = new


WRITES = {
    "page": write_page,
    "slot": lambda pool, slots, new: pool.view(-1, 2, 16).index_put_((slots,), new),
    "index_copy": lambda pool, slots, new: pool.view(-1, 2, 16).index_copy_(
        0, slots.flatten(), new.flatten(0, 1)
    ),
}


def sdpa(q, k, v, visible):
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


def spelled_out(q, k, v, visible):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / 4).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def step(read=READS["index"], write=write_page, layout="tokens_first", attend=sdpa):
    def decode(q, k, v, cos, sin, table, lengths, *buffers):
        at = lengths[:, None] + torch.arange(q.shape[1], device=q.device)
        slots = table.gather(1, at // PAGE) * PAGE + at % PAGE
        q, k = (rope(x.transpose(1, 2), cos, sin) for x in (q, k))
        pools = LAYOUTS[layout][1](*buffers)
        write(pools[0], slots, k.transpose(1, 2)), write(pools[1], slots, v)
        keys, values = (read(pool, table).transpose(1, 2) for pool in pools)
        visible = torch.arange(keys.shape[2], device=q.device) <= at[:, None, :, None]
        return attend(q, keys, values, visible)

    return decode


def inputs(batch=2, tokens=1, layout="tokens_first", width=3):
    new = [randn(batch, tokens, heads, 16) for heads in (4, 2, 2)]
    tables = [randn(batch, 1, tokens, 16) for _ in range(2)]
    table = torch.randperm(PAGES)[: batch * width].view(batch, width).to(DEVICE)
    lengths = torch.arange(batch, device=DEVICE) * 2 + 3
    return *new, *tables, table, lengths, *(randn(*shape) for shape in LAYOUTS[layout][0])


def assert_fused(function, *given, **options):
    compiled = check(function, *given, gone=LEFTOVERS, **options)
    assert compiled.report.fusions == {"paged_attention": 1, "cache_write": 1}, compiled.reasons


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("read", READS)
def test_reads(read, batch, tokens):
    assert_fused(step(READS[read]), *inputs(batch, tokens))


@pytest.mark.parametrize(("batch", "tokens"), [(2, 1), (1, 3)])
@pytest.mark.parametrize("write", WRITES)
def test_writes(write, batch, tokens):
    assert_fused(step(write=WRITES[write]), *inputs(batch, tokens))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    assert_fused(step(layout=layout, attend=spelled_out), *inputs(layout=layout))


def test_through_inductor_with_a_negative_page():
    *new, table, lengths, keys, values = inputs()
    table[0, 0] -= PAGES
    table[:, -1] = -1
    assert_fused(step(), *new, table, lengths, keys, values, inductor=True)


def test_a_row_sees_what_another_row_writes():
    *new, table, lengths, keys, values = inputs()
    assert_fused(step(), *new, table[:1].repeat(2, 1), lengths.flip(0), keys, values)


@pytest.mark.parametrize(("is_promised", "launches"), [(False, 1), (True, 0)])
def test_writes_that_no_other_row_reads_need_no_launch(is_promised, launches, tmp_path):
    options = {"ntops.unshared_writes": is_promised, "ntops.dump": tmp_path}
    assert_fused(step(), *inputs(3), options=options)
    assert list(tmp_path.glob("ntops_decode_attention*"))
    assert len(list(tmp_path.glob("ntops_append_tokens*"))) == launches


@pytest.mark.parametrize(("dynamic", "compiles"), [(None, 2), (True, 1)])
def test_one_graph_serves_every_size(dynamic, compiles):
    backend, function = Compiled(), step()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    for batch, width in ((3, 5), (5, 3), (2, 6)):
        assert_same_function(compiled, function, *inputs(batch, width=width))
    assert backend.compiles == backend.report.fusions["cache_write"] == compiles, backend.reasons


def test_a_shared_table_that_is_cut_short_with_no_mask():
    def attend(q, keys, values, table):
        k, v = (pool[table].flatten(0, 1)[:10].transpose(0, 1) for pool in (keys, values))
        return sdpa(q, k.expand(2, -1, -1, -1), v.expand(2, -1, -1, -1), None)

    *_, table, _, keys, values = inputs()
    compiled = check(attend, randn(2, 4, 1, 16), keys, values, table[0])
    assert compiled.report.fusions == {"paged_attention": 1}, compiled.reasons


def test_a_page_outside_the_pool_raises():
    *new, table, lengths, keys, values = inputs()
    table[0, -1] = PAGES
    if DEVICE == "cuda":
        pytest.skip("an assertion on the device would end the process")
    with pytest.raises(IndexError), torch.no_grad():
        torch.compile(step(), backend=Compiled())(*new, table, lengths, keys, values)


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda pool, table: pool[table].transpose(1, 2).flatten(1, 2), "table's order"),
        (lambda pool, table: pool[table].flatten(1, 2)[:, PAGE:], "table's order"),
        (lambda pool, table: pool[table.T].transpose(0, 1).flatten(1, 2), "table"),
    ],
    ids=["interleaved", "late_start", "transposed_table"],
)
def test_look_alikes(read, reason):
    compiled = check(step(read), *inputs(), declined=reason)
    assert not compiled.report.fusions["paged_attention"]


def test_two_tables_are_declined():
    def attend(q, keys, values, table):
        k, v = keys[table].flatten(1, 2), values[table.flip(1)].flatten(1, 2)
        return sdpa(q, k.transpose(1, 2), v.transpose(1, 2), None)

    *_, table, _, keys, values = inputs()
    check(attend, randn(2, 4, 1, 16), keys, values, table, declined="different page tables")
