"""A Llama through the whole backend, as users run it."""

import copy
import re

import pytest
import torch
import transformers
from compiled import Compiled
from numerics import DEVICE, assert_within_promise
from tiny_models import tiny_model, tokens
from torch._inductor.utils import run_and_get_code

import ntcompile
from ntcompile._compat.transformers import cache_argument

BF16 = torch.bfloat16
STEPS = 200 if DEVICE == "cuda" else 4


def decode(model, call, prompt, steps, cache=None):
    if cache is None:
        cache = transformers.StaticCache(model.config, max_cache_len=256)
    cache.reset()
    model(prompt[:, :-steps], **cache_argument(model, cache))
    following = (token.contiguous() for token in prompt[:, -steps:].split(1, 1))
    return torch.cat(
        [call(token, **cache_argument(model, cache)).logits.clone() for token in following]
    )


@pytest.mark.parametrize(
    ("family", "batch"), [("llama", 1), pytest.param("qwen3", 3, marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_decode_is_accurate_repeatable_and_follows_the_weights(family, batch):
    model, prompt = tiny_model(family, dtype=BF16), tokens(batch, 30 + STEPS)
    backend = Compiled(inductor=True)
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead", fullgraph=True)
    cache = transformers.StaticCache(model.config, max_cache_len=256)
    for _ in range(2):
        exact = copy.deepcopy(model).double()
        actual = decode(model, compiled, prompt, STEPS, cache)
        expected = (decode(m, m, prompt, STEPS) for m in (model, exact))
        assert_within_promise(actual, *expected)
        assert torch.equal(actual, decode(model, compiled, prompt, STEPS, cache))
        model.load_state_dict(tiny_model(family, dtype=BF16).state_dict())
    assert backend.calls["ntcompile.cached_attention"] == 2


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "phi3",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("llama", "qwen2", "gemma")),
    ],
)
@torch.no_grad()
def test_a_decode_layer_is_five_ops(family):
    model = tiny_model(family, dtype=BF16)
    cache = transformers.StaticCache(model.config, max_cache_len=256)
    model(tokens(1, 5), **cache_argument(model, cache))
    report = ntcompile.explain(model)(tokens(1, 1), **cache_argument(model, cache))
    ours = {op.name: op.calls for op in report.coverage if op.runner == "ninetoothed"}
    assert ours == {
        "ntcompile.gemm": 2 * 4 + 1,
        "ntcompile.cached_attention": 2,
        "ntcompile.block_mask": 1,
    }
    assert not [op for op in report.coverage if op.runner == "library"]


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_growing_cache_stays_fused_when_dynamo_makes_its_length_dynamic(attention):
    model, prompt, backend = tiny_model("llama", attention), tokens(1, 24), Compiled()
    exact = copy.deepcopy(model).double()
    runs = (model, torch.compile(model, backend=backend)), (model, model), (exact, exact)
    assert_within_promise(*(decode(*run, prompt, 4, transformers.DynamicCache()) for run in runs))
    assert len(backend.graphs) == 2 and not backend.reasons
    assert backend.calls["ntcompile.attention"] == 4 and not backend.calls["ntcompile.block_mask"]


@pytest.mark.slow
def test_generate_with_a_compile_config():
    model, prompt = tiny_model("llama"), tokens(2, 9)
    padding = torch.ones_like(prompt)
    padding[0, :4] = 0
    config = transformers.CompileConfig(backend="ntops")
    config._compile_all_devices = True
    options = {"attention_mask": padding, "max_new_tokens": 6, "cache_implementation": "static"}
    expected = model.generate(prompt, disable_compile=True, **options)
    actual, codes = run_and_get_code(model.generate, prompt, compile_config=config, **options)
    assert torch.equal(actual, expected)
    assert len(codes) == 1 and len(re.findall(r"ntcompile[._]cached_attention\S*\(", codes[0])) == 2


@pytest.mark.parametrize(
    ("attention", "checkpointing"),
    [pytest.param("eager", False, marks=pytest.mark.slow), ("sdpa", True)],
)
# Or Dynamo leaves the checkpointed layers of newer transformers to eager, under any backend.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_training_gradients(attention, checkpointing):
    model, prompt = tiny_model("llama", attention, BF16, num_hidden_layers=1).train(), tokens(2, 70)
    if checkpointing:
        model.gradient_checkpointing_enable()
    positions = torch.arange(70, device=DEVICE).expand(2, -1) % 45  # Two packed sequences.
    backend, exact = Compiled(inductor=True), copy.deepcopy(model).double()

    def gradients(model, call):
        loss = call(prompt, labels=prompt, position_ids=positions, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    compiled = torch.compile(model, backend=backend)
    runs = gradients(model, compiled), gradients(model, model), gradients(exact, exact)
    for results in zip(*runs):
        assert_within_promise(*results)
    assert backend.report.fused["attention"] == backend.calls["ntcompile.attention_backward"] == 1


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_eval_without_no_grad_keeps_the_fused_attention(attention):
    assert ntcompile.explain(tiny_model("llama", attention))(tokens(1, 9)).fused["attention"] == 2


@torch.no_grad()
def test_a_deep_model_followed_by_an_unknown_operator_compiles():
    @torch.library.custom_op("test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halve.register_fake(torch.empty_like)

    def deep(x, weight):
        for _ in range(40):
            x = x + torch.nn.functional.linear(x, weight)
        return halve(x)

    x, weight = torch.ones(1, 64, device=DEVICE), torch.zeros(64, 64, device=DEVICE)
    backend = Compiled(inductor=True)
    assert torch.equal(torch.compile(deep, backend=backend)(x, weight), x / 2)
    assert sum(n for name, n in backend.calls.items() if name.startswith("ntcompile.")) == 40
