"""The spellings of attention over a latent cache, and the formulas that only look like it."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from compiled import Compiled, assert_same_function, check
from numerics import DEVICE, randn
from spellings import RMS_NORMS, ROPES
from tiny_models import tiny_model, tokens

HEADS, OWN, SHARED, VALUE, RANK = 3, 16, 8, 12, 40
EXPANSIONS = ["aten.mm", "aten.bmm", "aten.cat", "aten.slice_scatter"]


def split(heads):
    return heads.unflatten(-1, (HEADS, -1)).split([OWN, VALUE], -1)


def two_weights(latent, weight):
    weights = weight.split([HEADS * OWN, HEADS * VALUE])
    return [F.linear(latent, part).unflatten(-1, (HEADS, -1)) for part in weights]


def dequantised(latent, weight):
    return split(F.linear(latent, (weight * 200).to(torch.int8).to(weight.dtype) / 200))


# Each gives the keys and the values as [batch, keys, heads, size].
EXPAND = {
    "linear": lambda latent, weight: split(F.linear(latent, weight)),
    "einsum": lambda latent, weight: split(torch.einsum("btc,nc->btn", latent, weight)),
    "two_weights": two_weights,
    "values_first": lambda latent, weight: (
        (latent @ weight.T).unflatten(-1, (HEADS, -1)).split([VALUE, OWN], -1)[::-1]
    ),
    "for_each_head": lambda latent, weight: (
        (latent[:, None] @ weight.view(HEADS, -1, RANK).mT).transpose(1, 2).split([OWN, VALUE], -1)
    ),
    "dequantised": dequantised,
}


def tokens_first(own, shared):
    return torch.cat([own, shared[:, :, None].expand(-1, -1, HEADS, -1)], -1).transpose(1, 2)


def assigned(own, shared):
    keys = own.new_empty(len(own), HEADS, own.shape[1], OWN + SHARED)
    keys[..., -SHARED:] = shared[:, None]
    keys[..., :OWN] = own.transpose(1, 2)
    return keys


JOINS = {
    "tokens_first": tokens_first,
    "assigned": assigned,
    "interleaved": lambda own, shared: torch.cat(
        [own, shared[:, :, None].repeat_interleave(HEADS, 2)], -1
    ).transpose(1, 2),
    "shared_first": lambda own, shared: torch.cat(
        [shared[:, None].repeat(1, HEADS, 1, 1), own.transpose(1, 2)], -1
    ),
}


def spelled_out(q, k, v, visible):
    return (q @ k.mT * 0.2).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def step(expand=EXPAND["linear"], join=tokens_first, attend=F.scaled_dot_product_attention):
    def decode(q, latent, shared, weight, visible):
        own, values = expand(latent, weight)
        return attend(q, join(own, shared), values.transpose(1, 2), visible)

    return decode


def inputs(batch=2, queries=1, keys=21, dtype=torch.float32):
    q = randn(batch, HEADS, queries, OWN + SHARED, dtype=dtype)
    caches = [randn(batch, keys, size, dtype=dtype) for size in (RANK, SHARED)]
    weight = randn(HEADS * (OWN + VALUE), RANK, dtype=dtype, scale=RANK**-0.5)
    return q, *caches, weight, randn(batch, 1, queries, keys) > -1


def assert_absorbed(function, *given, **options):
    compiled = check(function, *given, gone=EXPANSIONS, **options)
    assert compiled.report.fused["latent_attention"] == 1, compiled.reasons
    return compiled


@pytest.mark.parametrize("expand", EXPAND)
def test_expansions(expand):
    assert_absorbed(step(EXPAND[expand]), *inputs(dtype=torch.bfloat16))


@pytest.mark.parametrize(("join", "batch", "queries"), list(zip(JOINS, (1, 2, 2, 1), (3, 2, 1, 1))))
def test_joins(join, batch, queries):
    assert_absorbed(step(join=JOINS[join], attend=spelled_out), *inputs(batch, queries))


def test_under_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_absorbed(step(), *inputs())


def test_terms_of_the_absorbed_query_may_cancel():
    """Two large channels of the latent are equal, and their weights nearly opposite."""
    q, latent, shared, weight, visible = inputs(dtype=torch.bfloat16)
    latent[..., :2] = latent[..., :1] * 30
    weight[:, 1] = weight[:, 2] / 30 - weight[:, 0]
    assert_absorbed(step(), q, latent, shared, weight, visible)


def test_the_absorbed_query_may_leave_the_range_of_float16():
    q, latent, shared, weight, visible = inputs(dtype=torch.float16)
    assert_absorbed(step(), q * 1000, latent / 3000, shared / 1000, weight * 200, visible)


def test_one_graph_absorbs_for_few_queries_and_expands_for_many():
    backend, function = Compiled(), step()
    compiled = torch.compile(function, backend=backend)
    for queries, keys in ((2, 9), (3, 11), (70, 75), (5, 140)):
        assert_same_function(compiled, function, *inputs(2, queries, keys, torch.float16))
    assert backend.compiles == backend.report.fused["latent_attention"] == 2


def test_the_norm_the_rotation_and_the_writes_are_taken_in():
    rope = ROPES["neighbours_to_halves"]

    def decode(q, latents, keys, weight, visible, new, norm_weight, cos, sin, at):
        q = torch.cat([q[..., :OWN], rope(q[..., OWN:], cos, sin)], -1)
        latents[:, at] = RMS_NORMS["llama"](new[..., :RANK], norm_weight)
        keys[:, at] = rope(new[..., RANK:], cos, sin)
        return step()(q, latents, keys, weight, visible)

    new = randn(2, 1, RANK + SHARED), randn(RANK), randn(1, SHARED // 2), randn(1, SHARED // 2)
    at = torch.tensor([5], device=DEVICE)
    compiled = assert_absorbed(decode, *inputs(), *new, at, inductor=True)
    assert [name for name in compiled.calls if "ntcompile" in name] == [
        "ntcompile.cached_attention"
    ]


@pytest.mark.parametrize(
    ("family", "attention"), [("deepseek_v2", "eager"), ("deepseek_v3", "sdpa")]
)
@torch.no_grad()
def test_a_model(family, attention):
    sizes = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": None, "v_head_dim": 8}
    sizes |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "first_k_dense_replace": 1}
    model, ids = tiny_model(family, attention, num_hidden_layers=1, **sizes), tokens(2, 6)
    compiled = torch.compile(model, backend=(backend := Compiled()))
    cache = transformers.StaticCache(model.config, max_cache_len=9)
    model(ids[:, :5], past_key_values=cache)
    logits = compiled(ids[:, 5:], past_key_values=cache).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 5:], atol=2e-5, rtol=2e-5)
    assert backend.report.fused["latent_attention"] == backend.report.fusions["cache_write"] == 1
    assert not backend.calls["ntcompile.rope"] + backend.calls["ntcompile.norm"]


def adapted(latent, weight):
    return split(F.linear(latent, weight) + F.linear(F.linear(latent, weight[:4]), weight[:, :4]))


def other_latents(latent, weight):
    return two_weights(latent, weight)[0], two_weights(latent.flip(1), weight)[1]


def heads_outside(latent, weight):
    heads = F.linear(latent, weight).view(len(latent), HEADS, -1, OWN + VALUE)
    return heads.transpose(1, 2).split([OWN, VALUE], -1)


def also_returned(q, k, v, visible):
    return F.scaled_dot_product_attention(q, k, v, visible), v.sum()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (step(lambda latent, w: split(F.linear(latent, w, w[:, 0]))), "has a bias"),
        (step(adapted), "an adapter"),
        (step(other_latents), "different latents"),
        (step(heads_outside), "row of the expansion"),
        (step(attend=also_returned), "also used elsewhere"),
        (step(join=lambda k, _: torch.cat([k, k[..., :SHARED]], -1).transpose(1, 2)), None),
    ],
    ids=["bias", "adapter", "two_latents", "heads_outside", "shared", "own_keys"],
)
def test_look_alikes(function, reason):
    check(function, *inputs(), fused={"attention": 1}, declined=reason)


def test_training_keeps_the_expansion():
    q, *others = inputs()
    check(step(), q.requires_grad_(), *others, fused={"attention": 1}, declined="gradients are on")
