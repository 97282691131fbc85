"""Routers with a bias or groups, and shared experts. No near tie decides a choice."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check, wide
from numerics import DEVICE, randn
from tiny_models import tiny_model

from ntcompile.ops import Route, RoutedExperts

EXPERTS, GROUPS, TOP_K, WIDTH, INNER = 12, 4, 3, 32, 16


def launches(compiled):
    found = (o for o in compiled.report.coverage if o.runner != "view")
    return {o.name.removeprefix("ntcompile."): o.calls for o in found}


def routes(compiled):
    nodes = [node for graph in compiled.graphs for node in graph]
    alone = [Route.from_arguments(n.args) for n in nodes if n.target is Route.overload]
    fused = [n.args for n in nodes if n.target is RoutedExperts.overload]
    return alone + [RoutedExperts.from_arguments(args).route for args in fused]


def weights(*shapes, dtype=torch.float32):
    return [randn(*shape, scale=shape[-1] ** -0.5, dtype=dtype) for shape in shapes]


def stacks(dtype=torch.float32):
    return weights((EXPERTS, INNER, WIDTH), (EXPERTS, WIDTH, INNER), dtype=dtype)


def experts(x, ids, shares, up, down):
    hidden = (up[ids] @ x[:, None, :, None]).relu().square()
    return (shares[..., None] * (down[ids] @ hidden)[..., 0]).sum(1).to(x.dtype)


def with_router(router):
    def layer(x, logits, bias, up, down):
        return experts(x, *router(logits, bias), up, down)

    return layer


def inputs(tokens):
    torch.manual_seed(tokens)
    return randn(tokens, WIDTH), randn(tokens, EXPERTS), randn(EXPERTS, scale=0.3), *stacks()


def two_best(grouped):
    return grouped.topk(2)[0].sum(-1)


def in_best_groups(keys, total=two_best, kept=2, fill=-math.inf, largest=True):
    totals = total(keys.view(len(keys), GROUPS, -1))
    mask = torch.zeros_like(totals).scatter_(1, totals.topk(kept, largest=largest)[1], 1)
    mask = mask[..., None].expand(-1, -1, EXPERTS // GROUPS).reshape(-1, EXPERTS)
    return keys.masked_fill(~mask.bool(), fill)


def deepseek_v3(logits, bias, limit=in_best_groups):
    scores = logits.sigmoid()
    ids = limit(scores + bias).topk(TOP_K, sorted=False)[1]
    shares = scores.gather(1, ids)
    return ids, shares / (shares.sum(-1, keepdim=True) + 1e-20) * 2.5


def limited_by(limit):
    return lambda logits, bias: deepseek_v3(logits, bias, limit)


def by_dropped_groups(keys):
    grouped = keys.unflatten(1, (GROUPS, -1))
    is_dropped = keys.new_ones(len(keys), GROUPS, dtype=torch.bool)
    is_dropped.scatter_(1, grouped.amax(-1).topk(2)[1], False)
    return grouped.masked_fill(is_dropped[..., None], -math.inf).flatten(1)


def deepseek_v2(logits, _):
    """Its one group has too few experts, so a weight of zero is chosen."""
    masked = in_best_groups(logits.softmax(-1), lambda g: g.max(-1).values, kept=1, fill=0.0)
    shares, ids = masked.topk(TOP_K + 1)
    return ids, 16 * shares


def gemma_4(logits, scales):
    shares, ids = logits.softmax(-1).topk(TOP_K)
    return ids, shares / shares.sum(-1, keepdim=True) * scales[ids]


def ernie(logits, bias):
    scores = logits.softmax(1)
    ids = (bias[None] + scores).topk(TOP_K)[1]
    shares = scores.gather(-1, ids)
    return ids, shares / shares.sum(-1, keepdim=True).clamp(min=0.4)


ROUTERS = {
    "groups": deepseek_v3,
    "no_groups": limited_by(lambda keys: keys),
    "every_group": limited_by(lambda keys: in_best_groups(keys, kept=GROUPS)),
    "dropped_groups": limited_by(by_dropped_groups),
    "masked_weights": deepseek_v2,
    "expert_scales": gemma_4,
    "least_sum": ernie,
}


@pytest.mark.parametrize(("name", "tokens"), [*((name, 1) for name in ROUTERS), ("groups", 3)])
def test_a_router_is_fused_whole(name, tokens):
    compiled = check(with_router(ROUTERS[name]), *inputs(tokens), fused={"experts": 1})
    ops = ["routed_experts"] if tokens == 1 else ["route", "experts"]
    assert launches(compiled) == dict.fromkeys(ops, 1), compiled.reasons


def test_groups_give_eagers_choice_for_every_count_of_tokens():
    def layer(x, logits, bias, up, down):
        ids, shares = deepseek_v3(logits, bias)
        return experts(x[:, :8], ids, shares, up[:, :8, :8], down[:, :8, :8]), ids.sort().values

    compiled = torch.compile(layer, backend=(backend := Compiled()))
    for tokens in (2, 40):
        x, logits, *rest = inputs(tokens)
        for tensor in (x, logits):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_same_function(
            lambda *given, x=x, logits=logits: compiled(x, logits, *given[2:]),
            layer,
            x,
            logits,
            *rest,
        )
    assert backend.compiles == 1 and routes(backend)[0].groups is not None


def test_a_bias_is_added_in_the_type_that_eager_adds_it_in():
    """In bfloat16 every key would be 300, and the first experts would be chosen."""

    def router(logits, bias):
        ids = (wide(scores := logits.sigmoid()) + bias).topk(TOP_K)[1]
        return ids, scores.gather(1, ids)

    x, _, _, *rest = inputs(1)
    logits = torch.arange(EXPERTS, device=DEVICE).bfloat16()[None] / 4
    compiled = check(with_router(router), x, logits, torch.full_like(logits[0], 300), *rest)
    assert launches(compiled) == {"routed_experts": 1}


def by_interleaved_groups(keys):
    totals = two_best(keys.view(len(keys), GROUPS, -1))
    mask = torch.zeros_like(totals).scatter_(1, totals.topk(2)[1], 1)
    return keys.masked_fill(mask.repeat(1, EXPERTS // GROUPS) == 0, -math.inf)


def by_the_other_groups(keys):
    return keys.where(in_best_groups(keys).isinf(), -math.inf)


OTHER_GROUPS = {
    "the_worst": lambda keys: in_best_groups(keys, largest=False),
    "their_mean": lambda keys: in_best_groups(keys, lambda g: g.mean(-1)),
    "their_worst": lambda keys: in_best_groups(keys, lambda g: g.topk(2, -1, False)[0].sum(-1)),
    "other_keys": lambda keys: in_best_groups(keys, lambda g: two_best(g.cos())),
    "strided": lambda keys: in_best_groups(keys, lambda g: g.view(-1, 3, GROUPS).amax(1)),
    "softmax_of_each": lambda keys: in_best_groups(keys.view(-1, GROUPS, 3).softmax(2).flatten(1)),
    "interleaved": by_interleaved_groups,
    "the_others": by_the_other_groups,
}


@pytest.mark.parametrize("name", OTHER_GROUPS)
def test_a_mask_that_only_looks_like_groups_stays_in_the_graph(name):
    compiled = check(with_router(limited_by(OTHER_GROUPS[name])), *inputs(2), fused={"experts": 1})
    assert [route.groups for route in routes(compiled)] == [None]


def biased_weights(logits, bias):
    shares, ids = (logits.sigmoid() + bias).topk(TOP_K)
    return ids, shares


def other_scores(logits, bias):
    ids = (logits.sigmoid() + bias).topk(TOP_K)[1]
    return ids, logits.softmax(-1).gather(1, ids)


def another_tokens_scores(logits, bias):
    ids = ((scores := logits.sigmoid()) + bias).topk(TOP_K)[1]
    return ids, scores.flip(0).gather(1, ids)


def bias_for_each_token(logits, bias):
    ids = ((scores := logits.sigmoid()) + bias * logits[:, :1]).topk(TOP_K)[1]
    return ids, scores.gather(1, ids)


def scales_of_other_ids(logits, scales):
    shares, ids = logits.softmax(-1).topk(TOP_K)
    return ids, shares * scales[ids.flip(1)]


@pytest.mark.parametrize(
    "router",
    [biased_weights, other_scores, another_tokens_scores, bias_for_each_token, scales_of_other_ids],
)
def test_other_biases_and_scales_stay_in_the_graph(router):
    (route,) = routes(check(with_router(router), *inputs(2), fused={"experts": 1}))
    assert route.bias is None and route.expert_scales is None


def test_scores_that_are_also_read_before_their_sum_keep_the_order_of_the_ids():
    def layer(x, logits, _, up, down):
        scores, ids = logits.sigmoid().topk(TOP_K, sorted=False)
        result = experts(x, ids, scores / scores.sum(-1, keepdim=True), up, down)
        return result, torch.zeros_like(logits).scatter(1, ids, scores + 1)

    check(layer, *inputs(3), fused={"experts": 1}, gone=["aten.topk"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_widened_router_of_several_rows_is_as_exact_as_float32(dtype):
    def logits(x, weight):
        return F.linear(wide(x), wide(weight))

    compiled = check(logits, randn(8, 2688, dtype=dtype), *weights((128, 2688), dtype=dtype))
    assert launches(compiled) == {"gemm": 1}


def with_shared_expert(x, router, gate, first, second, up, down, gated=True, use=lambda y: y):
    """The router's weight is float32, unless the shared expert has a gate."""
    normed = F.rms_norm(x, (WIDTH,))
    logits = F.linear(normed, router) if gated else F.linear(wide(normed), wide(router))
    shares, ids = logits.softmax(-1).topk(TOP_K)
    shared = F.linear(F.silu(F.linear(normed, first[:24])) * F.linear(normed, first[24:]), second)
    shared = torch.sigmoid(F.linear(normed, gate)) * shared if gated else shared
    return x + (experts(normed, ids, shares, up, down) + use(shared))


def shared_inputs(tokens, dtype=torch.bfloat16):
    x = randn(tokens, WIDTH, dtype=dtype)
    router = torch.arange(EXPERTS).to(x)[:, None] * x.sum(0) / WIDTH / 4  # Logits far apart.
    return x, router, *weights((1, WIDTH), (48, WIDTH), (WIDTH, 24), dtype=dtype), *stacks(dtype)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_a_shared_expert_adds_no_launch_for_few_tokens(tokens, gated):
    compiled = check(lambda *given: with_shared_expert(*given, gated), *shared_inputs(tokens))
    apart = {"gemm": 3, "route": 1, "experts": 1}
    assert launches(compiled) == ({"gemm": 1, "routed_experts": 1} if tokens < 3 else apart)


def test_a_shared_expert_that_is_also_used_elsewhere_keeps_its_launch():
    def layer(*given):
        results = []
        return with_shared_expert(*given, use=lambda y: results.append(y) or y), results

    assert launches(check(layer, *shared_inputs(1))) == {"gemm": 2, "routed_experts": 1}


_SIZES = {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "num_hidden_layers": 1}
_GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
BLOCKS = {
    "deepseek_v3": _GROUPED | {"first_k_dense_replace": 0},
    "nemotron_h": _GROUPED | {"layers_block_type": ["moe"]},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 40},
}


@pytest.mark.parametrize("family", BLOCKS)
@torch.no_grad()
def test_a_block_of_transformers_is_three_launches(family):
    model = tiny_model(family, "eager", torch.float32, **_SIZES, **BLOCKS[family])
    model.set_experts_implementation("batched_mm")
    (block,) = (module for module in model.modules() if hasattr(module, "experts"))
    getattr(block.gate, "e_score_correction_bias", torch.empty(0)).normal_(std=0.2)
    x, backend = randn(1, 1, model.config.hidden_size), Compiled()
    actual = torch.compile(block, backend=backend, fullgraph=True)(x)
    torch.testing.assert_close(actual, block(x))
    assert launches(backend) == {"gemm": 1, "routed_experts": 1}, backend.reasons
