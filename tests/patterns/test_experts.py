"""Routed MLPs in each spelling. The routing is given, so that no near tie decides a result."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check, wide
from kernel_cases import random_words
from numerics import DEVICE, assert_within_promise, randn
from tiny_models import tiny_model

BF16 = {"dtype": torch.bfloat16}
EXPERTS, TOP_K, WIDTH, INNER = 4, 2, 64, 32


def routed(tokens, low=0, high=EXPERTS, dtype=torch.bfloat16):
    ids = torch.randint(low, high, (tokens, TOP_K), device=DEVICE)
    return randn(tokens, WIDTH, dtype=dtype), ids, randn(tokens, TOP_K, dtype=dtype)


def stacks(*shapes):
    return [randn(EXPERTS, *shape, scale=shape[-1] ** -0.5, **BF16) for shape in shapes]


def three_stacks():
    return stacks((INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER))


def by_einsum(x, ids, shares, gate, up, down):
    hidden = F.silu(torch.einsum("ti,taoi->tao", x, gate[ids]))
    hidden = hidden * torch.einsum("ti,taoi->tao", x, up[ids])
    return torch.einsum("tai,ta->ti", torch.einsum("tao,taio->tai", hidden, down[ids]), shares)


def by_matmul(x, ids, shares, up, down, activation=F.gelu):
    hidden = activation(up[ids] @ x[:, None, :, None])
    return (shares[..., None, None] * (down[ids] @ hidden)).sum(1)[..., 0]


def launches(compiled):
    return {o.name: o.calls for o in compiled.report.coverage if o.runner != "view"}


@pytest.mark.parametrize("tokens", [1, 2, 7])
def test_a_gather_with_einsum(tokens):
    compiled = check(by_einsum, *routed(tokens, low=-EXPERTS), *three_stacks())
    assert launches(compiled) == {"ntcompile.experts": 1}, compiled.reasons


@pytest.mark.parametrize("activation", [F.gelu, lambda y: F.relu(y).square()])
def test_experts_without_a_gate(activation):
    def layer(x, *rest):
        return x + by_matmul(x, *rest, activation)

    compiled = check(layer, *routed(2), *three_stacks()[1:], fused={"experts": 1})
    assert launches(compiled) == {"ntcompile.experts": 1}


def test_one_graph_serves_every_count_of_tokens():
    backend, weights = Compiled(inductor=True), three_stacks()
    compiled = torch.compile(by_einsum, backend=backend)
    for tokens in (2, 19):
        routing = routed(tokens)
        for tensor in routing:
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_same_function(
            lambda *given, routing=routing: compiled(*routing, *given[3:]),
            by_einsum,
            *routing,
            *weights,
        )
    assert backend.compiles == 1 and launches(backend) == {"ntcompile.experts": 1}


@pytest.mark.parametrize("tokens", [1, 5])
def test_int8_experts_with_a_scale_after_each_product(tokens):
    def layer(x, ids, shares, up, up_scale, down, down_scale):
        hidden = torch.einsum("ti,taoi->tao", x, up.to(x.dtype)[ids]) * up_scale[ids]
        results = torch.einsum("tao,taio->tai", hidden.relu(), down[ids].to(x.dtype))
        return (results * down_scale[ids] * shares[..., None]).sum(1)

    up, down = (random_words(*w.shape, dtype=torch.int8) for w in three_stacks()[1:])
    scales = [randn(EXPERTS, n, scale=0.002, **BF16) for n in (INNER, WIDTH)]
    compiled = check(layer, *routed(tokens), up, scales[0], down, scales[1])
    assert launches(compiled) == {"ntcompile.experts": 1}, compiled.reasons


def test_packed_experts_with_a_scale_for_each_block():
    def matrices(codes, scale, ids):
        codes = torch.stack([codes[ids] & 15, codes[ids] >> 4], -1).flatten(-2).to(scale.dtype) - 8
        return codes * scale[ids].repeat_interleave(16, -2).repeat_interleave(32, -1)

    def layer(x, ids, shares, both, both_scale, down, down_scale):
        gate, up = (matrices(both, both_scale, ids) @ x[:, None, :, None]).chunk(2, 2)
        results = matrices(down, down_scale, ids) @ (F.silu(gate) * up)
        return (results[..., 0] * shares[..., None]).sum(1)

    both, down = random_words(EXPERTS, 2 * INNER, WIDTH // 2), random_words(EXPERTS, WIDTH, 16)
    scales = [randn(EXPERTS, *shape, scale=0.03, **BF16) for shape in ((4, 2), (4, 1))]
    compiled = check(layer, *routed(2), both, scales[0], down, scales[1])
    assert launches(compiled) == {"ntcompile.experts": 1}, compiled.reasons


@pytest.mark.parametrize(
    ("family", "implementation", "dtype", "tokens"),
    [
        ("mixtral", "batched_mm", torch.float16, 2),
        ("mixtral", "grouped_mm", torch.float32, 9),
        ("gpt_oss", "batched_mm", torch.bfloat16, 9),
        ("gpt_oss", "grouped_mm", torch.bfloat16, 2),
    ],
    ids=str,
)
@torch.no_grad()
def test_transformers_with_ids_past_the_last_expert(family, implementation, dtype, tokens):
    model = tiny_model(family, "eager", dtype, num_hidden_layers=1)
    exact = copy.deepcopy(model).double()
    model.set_experts_implementation(implementation)
    exact.set_experts_implementation("batched_mm")
    (x, ids, shares), backend = routed(tokens, dtype=dtype), Compiled()
    ids[0, 1] = EXPERTS
    experts, wider = (each.model.layers[0].mlp.experts for each in (model, exact))
    # Later releases expect such ids only where other ranks hold the other experts.
    experts._is_expert_parallel = wider._is_expert_parallel = True
    counted = shares * (ids < EXPERTS) if implementation == "grouped_mm" else shares
    assert_within_promise(
        torch.compile(experts, backend=backend, fullgraph=True)(x, ids, shares),
        experts(x, ids, shares),
        wider(x.double(), ids, counted.double()),
    )
    # Later releases also zero the routing weights of those ids.
    masking = {"aten.ge", "aten.where", "aten.scalar_tensor"}
    assert launches(backend).keys() - masking == {"ntcompile.experts"}, backend.reasons


def softmax_first(logits):
    scores, ids = logits.softmax(-1).topk(TOP_K)
    return ids, (scores / scores.sum(-1, keepdim=True)).to(logits.dtype)


def softmax_last(logits):
    scores, ids = logits.topk(TOP_K, sorted=False)
    return ids, scores.softmax(1)


def by_sigmoid(logits):
    scores, ids = logits.sigmoid().topk(TOP_K)
    return ids, scores


def with_logits(tokens):
    """A token's logits are far apart, so that no rounding decides."""
    logits = torch.stack([torch.randperm(EXPERTS) for _ in range(tokens)])
    return routed(tokens)[0], logits.to(DEVICE, torch.bfloat16), *three_stacks()[1:]


@pytest.mark.parametrize("router", [softmax_first, softmax_last, by_sigmoid])
@pytest.mark.parametrize(
    ("tokens", "ops"), [(1, ["routed_experts"]), (2, ["routed_experts"]), (3, ["route", "experts"])]
)
def test_a_plain_router_is_fused(router, tokens, ops):
    def layer(x, logits, up, down):
        return by_matmul(x, *router(logits), up, down)

    compiled = check(layer, *with_logits(tokens), fused={"experts": 1})
    assert launches(compiled) == {f"ntcompile.{name}": 1 for name in ops}


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_layer_of_few_tokens_is_three_launches(tokens):
    def layer(x, router, up, down):
        normed = F.rms_norm(x, (WIDTH,))
        return x + by_matmul(normed, *softmax_first(F.linear(normed, router)), up, down)

    x, _, *weights = with_logits(tokens)
    router = torch.arange(EXPERTS).to(x)[:, None] * x.sum(0) / WIDTH  # Logits near 0, 1, 2 and 3.
    compiled = check(layer, x, router, *weights, fused={"experts": 1, "rms_norm": 1})
    assert launches(compiled) == {"ntcompile.gemm": 1, "ntcompile.routed_experts": 1}


def test_a_sum_that_the_experts_or_a_matmul_take_in_is_no_near_miss():
    def layer(x, weight, logits, up, down):
        hidden = F.linear(x, weight)
        hidden = hidden + by_matmul(hidden, *softmax_first(logits), up, down)
        return hidden + F.linear(hidden.sin(), weight)

    x, *rest = with_logits(1)
    weight = randn(WIDTH, WIDTH, scale=WIDTH**-0.5, **BF16)
    compiled = check(layer, x, weight, *rest, fused={"experts": 1})
    fusions = compiled.report.fusions
    assert fusions["experts_residual"] == fusions["linear_residual"] == 1
    assert not compiled.report.declined


def test_a_fused_choice_serves_every_count_of_tokens():
    def layer(x, logits, up, down):
        return by_matmul(x, *softmax_first(logits), up, down)

    backend = Compiled(inductor=True)
    compiled = torch.compile(layer, backend=backend)
    for tokens in (2, 3, 19):
        x, logits, *weights = with_logits(tokens)
        for tensor in (x, logits):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_same_function(
            lambda *given, x=x, logits=logits: compiled(x, logits, *given[2:]),
            layer,
            x,
            logits,
            *weights,
        )
    assert backend.compiles == 1 and launches(backend) == {"ntcompile.routed_experts": 1}


CHOICES_APART = {
    "ids are also used": lambda x, ids, shares, *rest: (by_matmul(x, ids, shares, *rest), ids),
    "weights are also used": lambda x, ids, shares, *rest: (
        by_matmul(x, ids, shares, *rest),
        shares,
    ),
    "changed after": lambda x, ids, shares, *rest: by_matmul(x, ids, shares.sin(), *rest),
}


@pytest.mark.parametrize("reason", CHOICES_APART)
def test_a_choice_that_others_need_is_a_launch_of_its_own(reason):
    def layer(x, logits, *weights):
        return CHOICES_APART[reason](x, *softmax_last(logits), *weights)

    compiled = check(layer, *with_logits(1), fused={"experts": 1}, declined=reason)
    assert compiled.calls["ntcompile.route"] == compiled.calls["ntcompile.experts"] == 1


def test_another_router_still_feeds_the_experts():
    def layer(x, ids, shares, up, down):
        return by_matmul(x, ids.sort().values, shares, up, down)

    inputs = *routed(2), *three_stacks()[1:]
    check(layer, *inputs, fused={"experts": 1}, declined="straight from topk")


def slot_by_slot(x, ids, shares, up, down):
    return sum(
        shares[:, slot, None] * (down[chosen] @ F.gelu(up[chosen] @ x[..., None]))[..., 0]
        for slot, chosen in enumerate(ids.T)
    )


def averaged(x, ids, shares, up, down):
    hidden = torch.einsum("ti,taoi->tao", x, up[ids]).relu()
    return torch.einsum("tao,taio->tai", hidden, down[ids]).mean(1)


def weighted_input(x, ids, shares, up, down):
    return (down[ids] @ F.silu(up[ids] @ (x[:, None] * shares[..., None])[..., None])).sum(1)


def over_the_tokens(x, ids, shares, up, down):
    results = down[ids] @ (up[ids] @ x[:, None, :, None]).relu()
    return (results[..., 0] * shares[..., None]).sum(0)


def with_results(x, ids, shares, up, down):
    results = down[ids] @ F.gelu(up[ids] @ x[:, None, :, None])
    return (results[..., 0] * shares[..., None]).sum(1), results


OTHER_SUMS = {
    slot_by_slot: "not summed",
    averaged: "not summed",
    weighted_input: "not each scaled",
    with_results: "also used elsewhere",
    over_the_tokens: "only their matmuls",
    lambda x, ids, shares, up, down: (
        (down[ids] @ (up[ids] @ x[:, None, :, None]).relu())[..., 0] * shares.T[..., None].sin()[0]
    ).sum(1): "not each scaled",
    lambda x, ids, shares, up, down: (
        (down[ids] @ (up[ids] @ x[None, :, :, None]).relu())[..., 0] * shares[..., None]
    ).sum(1): "different inputs",
}


@pytest.mark.parametrize(("layer", "reason"), OTHER_SUMS.items(), ids=list(OTHER_SUMS.values()))
def test_weights_are_read_in_place_before_any_other_sum(layer, reason):
    inputs = *routed(TOP_K), *three_stacks()[1:]
    fused = {"experts": TOP_K if layer is slot_by_slot else 1}
    check(layer, *inputs, fused=fused, declined=reason, gone=["aten.index", "aten.bmm"])


def test_one_expert_a_token_in_layer_after_layer():
    def layers(x, ids, shares, up, down):
        for chosen in ids.T:
            x = x + (down[chosen] @ (up[chosen] @ x[..., None]).relu())[..., 0]
        return x

    x, *rest = *routed(3), *three_stacks()[1:]
    check(layers, x, *rest, fused={"experts": TOP_K}, inductor=True)


def grouped_mm(rows, stack, offsets):
    if rows.dtype != torch.float64:
        return F.grouped_mm(rows, stack.mT, offs=offsets.int())
    chosen = torch.searchsorted(offsets, torch.arange(len(rows), device=DEVICE), right=True)
    return (stack[chosen] @ rows[..., None])[..., 0]


def arange(*bounds):
    return torch.arange(*bounds, device=DEVICE)


def zeros(ids):
    return ids.new_zeros(EXPERTS)


OFFSETS = {
    "histc": lambda ids, _: torch.histc(ids.float(), EXPERTS, 0, EXPERTS).cumsum(0),
    "one_hot": lambda ids, _: F.one_hot(ids, EXPERTS).sum((0, 1)).cumsum(0),
    "added": lambda _, ids: zeros(ids).scatter_add(0, ids, torch.ones_like(ids)).cumsum(0),
    "left": lambda _, ids: torch.searchsorted(ids, arange(1, EXPERTS + 1)),
    "right": lambda _, ids: torch.searchsorted(ids, arange(EXPERTS), right=True),
}
ROWS = {
    "divided": lambda x, order: x[order // TOP_K],
    "repeated": lambda x, order: x.repeat_interleave(TOP_K, 0)[order],
    "looked_up": lambda x, order: x[arange(len(x)).repeat_interleave(TOP_K)[order]],
    "gathered": lambda x, order: x.gather(0, (order // TOP_K)[:, None].expand(-1, WIDTH)),
}


def weighted(y, shares, order):
    return y * shares.flatten()[order, None]


SUMS = {
    "index_add": lambda x, y, shares, order: torch.zeros_like(x).index_add(
        0, order // TOP_K, weighted(y, shares, order)
    ),
    "widened": lambda x, y, shares, order: (
        wide(x).index_add(0, order // TOP_K, wide(weighted(y, shares, order))).to(x.dtype)
    ),
    "scatter_add": lambda x, y, shares, order: x.scatter_add(
        0, (order // TOP_K)[:, None].expand_as(y), weighted(y, shares, order)
    ),
    "bmm": lambda x, y, shares, order: (
        shares[:, None] @ torch.zeros_like(y).index_copy(0, order, y).view(-1, TOP_K, WIDTH)
    ),
}


def sorted_by_hand(offsets=OFFSETS["left"], rows=ROWS["divided"], total=SUMS["index_add"]):
    def layer(x, ids, shares, up, down):
        ids = ids % EXPERTS
        in_order, order = ids.flatten().sort()
        ends = offsets(ids, in_order)
        y = grouped_mm(F.silu(grouped_mm(rows(x, order), up, ends)), down, ends)
        return total(x, y, shares, order)

    return layer


@pytest.mark.parametrize(
    ("offsets", "rows", "total"), list(zip(OFFSETS, itertools.cycle(ROWS), itertools.cycle(SUMS)))
)
def test_a_sort_by_hand(offsets, rows, total):
    layer = sorted_by_hand(OFFSETS[offsets], ROWS[rows], SUMS[total])
    compiled = check(layer, *routed(5), *three_stacks()[1:], fused={"experts": 1})
    casts = {"prims.convert_element_type"} if total == "widened" else set()
    left = launches(compiled).keys()
    if offsets == "one_hot":  # Newer versions of torch check its range, which must stay.
        left -= {"aten.ge", "aten.lt", "aten.any", "aten.logical_not"}
    assert left == {"aten.remainder", "ntcompile.experts", *casts}


@pytest.mark.parametrize(
    "changed",
    [
        {"offsets": lambda _, ids: torch.searchsorted(ids, arange(1, EXPERTS + 1), right=True)},
        {"offsets": lambda ids, _: F.one_hot(ids, EXPERTS).sum((0, 1)).flip(0).cumsum(0)},
        {"offsets": lambda ids, _: torch.histc(ids.float(), EXPERTS, 0, 2 * EXPERTS).cumsum(0)},
        {"rows": lambda x, order: x.repeat(TOP_K, 1)[order]},
        {"rows": lambda x, order: x[arange(len(x)).repeat(TOP_K)[order]]},
        {
            "total": lambda x, y, shares, order: x.index_add(
                0, order // 3, weighted(y, shares, order)
            )
        },
    ],
)
def test_a_sort_by_hand_that_does_something_else(changed):
    compiled = check(sorted_by_hand(**changed), *routed(5), *three_stacks()[1:], fused={})
    assert compiled.reasons


def with_hidden(x, ids, shares, up, down):
    hidden = F.gelu(up[ids] @ x[:, None, :, None])
    return ((down[ids] @ hidden)[..., 0] * shares[..., None]).sum(1), hidden


NEAR_MISSES = {
    "different ids": lambda x, ids, shares, up, down: (
        (down[ids.flip(1)] @ (up[ids] @ x[:, None, :, None]).relu())[..., 0] * shares[..., None]
    ).sum(1),
    "none that we know": lambda *given: by_matmul(*given, activation=torch.sin),
    "rounds to": lambda *given: by_matmul(
        *given, activation=lambda y: y.to(torch.float8_e4m3fn).to(y.dtype).relu()
    ),
    "also used elsewhere": with_hidden,
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_declined(reason):
    check(NEAR_MISSES[reason], *routed(TOP_K), *three_stacks()[1:], fused={}, declined=reason)


def test_no_tokens():
    check(by_matmul, *routed(0), *three_stacks()[1:], fused={}, declined="empty")


def test_training_is_left_to_inductor():
    x, ids, shares = routed(3)
    weights = [weight.requires_grad_() for weight in three_stacks()[1:]]
    check(by_matmul, x, ids, shares, *weights, fused={}, declined="gradients are on")
