"""What an attention takes in around itself: norms of all kinds, a stored cache's query, a gate."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from compiled import Compiled, check, wide
from numerics import DEVICE, randn
from spellings import RMS_NORMS, ROPES
from tiny_models import tiny_model, tokens

HEADS, SIZE, KEYS = 4, 16, 12
norm, rope = RMS_NORMS["llama"], ROPES["halves"]


def attend(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def heads_of(x):
    return x.unflatten(-1, (-1, SIZE)).transpose(1, 2)


def merged(heads):
    return heads.transpose(1, 2).flatten(2)


def operands(count=1, dtype=torch.float32):
    caches = [randn(2, 2, KEYS, SIZE, dtype=dtype) for _ in range(2)]
    return randn(2, count, HEADS * SIZE, dtype=dtype), *caches


GATES = {
    "for_each_element": lambda out, g: merged(out) * g[..., : HEADS * SIZE].sigmoid(),
    "interleaved": lambda out, g: (
        g.unflatten(-1, (HEADS, -1)).chunk(2, -1)[1].flatten(2).sigmoid() * merged(out)
    ),
    "for_each_head": lambda out, g: out * g[..., :HEADS].sigmoid().mT[..., None],
    "softplus": lambda out, g: (
        out.transpose(1, 2) * F.softplus(wide(g[..., :HEADS] * 9)).to(g.dtype)[..., None]
    ),
    "upcast": lambda out, g: (wide(merged(out)) * wide(g[..., ::2]).sigmoid()).to(g.dtype),
}


def gated(gate):
    return lambda q, k, v, g: gate(attend(heads_of(q), k, v), g)


@pytest.mark.parametrize(("gate", "count"), list(zip(GATES, (1, 3, 4, 2, 1))))
def test_gates(gate, count):
    given = (
        *operands(count, torch.bfloat16),
        randn(2, count, 2 * HEADS * SIZE, dtype=torch.bfloat16),
    )
    compiled = check(gated(GATES[gate]), *given, gone=["aten.sigmoid", "aten.log1p", "aten.clone"])
    assert compiled.report.fusions == {"attention_gate": 1}, compiled.reasons


@pytest.mark.parametrize(
    ("gate", "reason"),
    [
        (lambda out, g: (out * g[0, 0, 0].sigmoid(), out), "without its gate"),
        (lambda out, g: out * g[0, :, :SIZE, None, None, None, None].sigmoid(), "is larger"),
        (lambda out, g: out * F.softplus(g[..., None, :SIZE], beta=2), None),
        (lambda out, g: out * F.softplus(g[..., None, :SIZE], threshold=1), None),
        (lambda out, g: out * out.sum(-1, keepdim=True).sigmoid(), None),
    ],
    ids=["shared", "larger", "beta", "threshold", "of_the_output"],
)
def test_look_alikes_of_a_gate(gate, reason):
    compiled = check(gated(gate), *operands(), randn(2, 1, 2 * HEADS * SIZE), declined=reason)
    assert not compiled.report.fusions["attention_gate"]


def normed_step(prepare):
    def decode(q, keys, values, k, weight, cos, sin):
        at = torch.arange(q.shape[1], device=q.device) + 2
        keys[:, :, at], values[:, :, at] = rope(prepare(k, weight), cos, sin), prepare_values(k)
        return attend(rope(prepare(q, weight), cos, sin), keys, values)

    def prepare_values(v):
        return F.rms_norm(heads_of(v), (SIZE,), eps=1e-3)

    return decode


def over_all_heads(x, weight):
    return heads_of(norm(x, weight[: x.shape[-1]]))


def over_strided_heads(x, weight):
    return norm(x, weight[: x.shape[-1]]).unflatten(-1, (SIZE, -1)).permute(0, 3, 1, 2)


def over_pairs_of_heads(x, weight):
    return heads_of(norm(x.unflatten(-1, (-1, 2 * SIZE)), weight[: 2 * SIZE]).flatten(2))


def over_tokens(x, weight):
    """There are as many tokens as the queries have heads."""
    rows = heads_of(x).flatten(2)
    return norm(rows, weight).unflatten(-1, (-1, SIZE))


@pytest.mark.parametrize(
    ("prepare", "count", "left"),
    [
        (over_all_heads, 1, 0),
        (over_all_heads, 3, 0),
        (over_strided_heads, 1, 2),
        (over_pairs_of_heads, 2, 1),
        (over_tokens, HEADS, 2),
    ],
)
def test_only_a_norm_over_a_tokens_heads_is_taken_in(prepare, count, left):
    new = randn(2, count, 2 * SIZE), randn(HEADS * SIZE), randn(count, SIZE), randn(count, SIZE)
    compiled = check(normed_step(prepare), *operands(count), *new)
    assert compiled.report.fusions["cache_write"] == 1 and len(compiled.norms) == left


@pytest.mark.parametrize("count", [1, 3])
def test_a_read_of_pools_with_no_write_and_a_bias_for_each_head(count):
    def cross(q, keys, values, slots, weight, bias):
        keys, values = (pool[slots].transpose(1, 2).contiguous() for pool in (keys, values))
        mask = bias.masked_fill(slots[:, None, None] == 0, torch.finfo(torch.float32).min)
        return attend(norm(heads_of(q), weight), keys, values, mask)

    pools = randn(30, 2, SIZE), randn(30, 2, SIZE)
    slots = torch.randint(30, (2, 140), device=DEVICE)
    given = operands(count)[0], *pools, slots, randn(SIZE), randn(1, HEADS, count, 140)
    compiled = check(cross, *given, gone=["aten.clone", "ntcompile.norm"])
    assert compiled.report.fusions == {"paged_attention": 1, "attention_query": 1}


def test_layers_share_a_bias_only_if_it_is_the_same():
    def layers(q, keys, values, bias, visible):
        q = heads_of(q)
        for factor in (1, 1, 2, 1):
            q = attend(q, keys, values, (bias * factor).masked_fill(~visible, -torch.inf))
        return q

    caches = randn(2, 2, 140, SIZE), randn(2, 2, 140, SIZE)
    masks = randn(1, HEADS, 1, 140), randn(2, 1, 1, 140) > 0
    assert check(layers, operands()[0], *caches, *masks).calls["ntcompile.block_mask"] == 2


_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 16,
    "global_head_dim": 320,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "sliding_window": 4,
    "hidden_size_per_layer_input": 0,
}
_MODELS = {
    "gemma4_text": (_GEMMA, {"cache_write": 2, "attention_query": 2}),
    "qwen3_5_text": (
        {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
        {"cache_write": 1, "attention_gate": 1},
    ),
    "olmo2": ({"num_hidden_layers": 1}, {"cache_write": 1}),
}


@pytest.mark.parametrize("family", _MODELS)
@torch.no_grad()
def test_a_models_whole_attention_is_one_op(family):
    settings, fusions = _MODELS[family]
    model, ids = tiny_model(family, **settings), tokens(1, 6)
    compiled = torch.compile(model, backend=(backend := Compiled()))
    cache = transformers.StaticCache(model.config, max_cache_len=9)
    model(ids[:, :5], past_key_values=cache)
    logits = compiled(ids[:, 5:], past_key_values=cache).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 5:], atol=1e-4, rtol=1e-4)
    assert {name: backend.report.fusions[name] for name in fusions} == fusions, backend.reasons
    assert not backend.calls["ntcompile.rope"] + backend.calls["aten.sigmoid"]
    assert len(backend.norms) <= settings["num_hidden_layers"]  # That after each MLP.
