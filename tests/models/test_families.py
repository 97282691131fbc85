"""Exact counts for transformers families. `--exhaustive` crosses every setting with each."""

import copy
import itertools
from collections import Counter

import torch
import transformers
from compiled import Compiled
from numerics import assert_within_promise
from tiny_models import tiny_model, tokens

from ntcompile._compat.transformers import cache_argument


def counts(norms, rope=4, attention=2, **gates):
    return Counter(rms_norm=norms, rope=rope, attention=attention, **gates)


COUNTS = {
    **dict.fromkeys(("llama", "qwen2", "mistral", "phi3"), counts(5, silu_mul=2)),
    **dict.fromkeys(("mixtral", "gpt_oss"), counts(5, silu_mul=2, experts=2)),
    **dict.fromkeys(("qwen3", "olmo2"), counts(9, silu_mul=2)),
    "gemma": counts(5, gelu_mul=2),
    "gemma2": counts(9, gelu_mul=2),
    "gemma3_text": counts(13, gelu_mul=2),
    "deepseek_v3": counts(9, silu_mul=3, experts=1),
    "cohere": counts(3, silu_mul=2),
    "gpt_neox": counts(0, layer_norm=5),
    "gpt2": counts(0, rope=0, layer_norm=5),
}
_EXPERTS = ("mixtral", "deepseek_v3", "gpt_oss")


def has_sdpa(family):
    """This differs between releases of transformers."""
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
        transformers.CONFIG_MAPPING[family]
    ]._supports_sdpa


def pytest_generate_tests(metafunc):
    settings = list(
        itertools.product(
            ("prefill", "static_cache", "dynamic_cache"),
            ("sdpa", "eager"),
            ("bfloat16", "float32"),
            ("static", "dynamic"),
        )
    )
    cases = []
    for index, family in enumerate(COUNTS):
        own = [(family, *s) for s in settings if has_sdpa(family) or "eager" in s]
        # The sample has each family once. The step is coprime to the number of settings.
        sampled = own[7 * index % len(own)]
        if index != 1:  # Tracing with symbols takes four times as long.
            sampled = (*sampled[:-1], "static")
        cases += own if metafunc.config.getoption("exhaustive") else [sampled]
    metafunc.parametrize(("family", "phase", "attention", "dtype", "shapes"), cases)


def logits(model, call, phase, prompt):
    if phase == "prefill":
        return call(prompt).logits
    if phase == "static_cache":
        cache = transformers.StaticCache(model.config, max_cache_len=140)
    else:
        cache = transformers.DynamicCache(config=model.config)
    model(prompt[:, :-1], **cache_argument(model, cache))
    return call(prompt[:, -1:].contiguous(), **cache_argument(model, cache)).logits


def route_by_position(model):
    """Fix each token's experts, and keep the router's weights, which are continuous once sorted.

    In 16 bits, rounding decides between experts that nearly tie. A swap in our run would break the
    bound, and one in eager's would widen it enough to hide a fault.
    """

    def reroute(router, inputs, output):
        scores, weights, chosen = output
        slots = torch.arange(chosen.numel(), device=chosen.device).view_as(chosen)
        return scores, weights.sort().values, slots % scores.shape[-1]

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    assert routers
    for router in routers:
        router.register_forward_hook(reroute)


@torch.no_grad()
def test_counts_and_logits(family, phase, attention, dtype, shapes):
    model, prompt = tiny_model(family, attention, getattr(torch, dtype)), tokens(2, 20)
    exact = copy.deepcopy(model).double()
    if family in _EXPERTS:  # Their grouped products take no float64, and trace only in bfloat16.
        exact.set_experts_implementation("batched_mm")
        if dtype == "float32":
            model.set_experts_implementation("batched_mm")
        else:
            route_by_position(model)
            route_by_position(exact)
    backend = Compiled()
    compiled = torch.compile(model, backend=backend, dynamic=shapes == "dynamic")
    runs = ((model, compiled), (model, model), (exact, exact))
    results = [logits(*run, phase, prompt) for run in runs]
    assert backend.report.fused == COUNTS[family], backend.reasons
    assert_within_promise(*results)
