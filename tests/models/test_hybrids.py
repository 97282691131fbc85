"""The recurrent layers of transformers' models, on pools of states as the engine keeps them."""

import sys
import types

import pytest
import torch
from compiled import Compiled
from numerics import DEVICE, randn
from recurrences import by_token, delta_inputs
from tiny_models import tiny_model, tokens
from torch.testing import assert_close
from transformers import Cache
from transformers.integrations import use_kernel_func_from_hub_with_fallback

from ntcompile._compat.recurrent import Slots, StateLayer
from ntcompile.backend import tracing

MIXERS = {"qwen3_5_text": "linear_attn", "nemotron_h": "mixer", "lfm2": "conv"}


@torch.no_grad()
def launches(family, shapes, dynamic_dim):
    """The one graph's operators that are neither views nor matmuls."""
    model = tiny_model(family)
    mixer = getattr(model.model.layers[0], MIXERS[family])
    layer = model(tokens(4, 5), use_cache=True).past_key_values.layers[0]
    slots, length = Slots.of(layer), torch.tensor(5, device=DEVICE)

    def step(x, rows, *pools):
        states = [pool[rows] for pool in pools]
        output = mixer(x, Cache(layers=[StateLayer(slots, states, length)]))
        for pool, state in zip(pools, states):
            pool[rows] = state
        return output

    compiled = torch.compile(step, backend=(backend := Compiled()), fullgraph=True)
    ours, theirs = ([state.clone() for state in slots.read(layer)] for _ in range(2))
    for shape in shapes:
        x, rows = randn(*shape, 64), torch.arange(shape[0], 0, -1, device=DEVICE)
        for tensor in (x, rows)[: 2 - dynamic_dim]:
            torch._dynamo.mark_dynamic(tensor, dynamic_dim)
        with tracing({}):
            output = compiled(x, rows, *ours)
        assert_close([output, *ours], [step(x, rows, *theirs), *theirs], atol=2e-5, rtol=1e-4)
    assert backend.compiles == 1
    calls = {o.name: o.calls for o in backend.report.coverage if o.runner != "view"}
    return calls.pop("ntcompile.gemm"), set(calls)


@pytest.mark.parametrize("family", MIXERS)
def test_a_decode_step_is_three_launches(family):
    between = {"ntcompile.filtered_recurrence_in_place", "aten.full"}
    between = {"ntcompile.causal_conv_in_place"} if family == "lfm2" else between
    assert launches(family, [(3, 1), (2, 1)], dynamic_dim=0) == (2, between)


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", pytest.param("nemotron_h", marks=pytest.mark.slow)]
)
def test_prefill_is_one_graph(family):
    _, between = launches(family, [(1, 3), (1, 37)], dynamic_dim=1)
    assert between == {"ntcompile.causal_conv_in_place", "ntcompile.recurrence_in_place"}


@torch.no_grad()
def test_a_library_that_transformers_has_bound_is_passed_by(monkeypatch):
    library = types.ModuleType("fast_library")
    library.rule = torch.compiler.disable(by_token)
    monkeypatch.setitem(sys.modules, "fast_library", library)
    bound = use_kernel_func_from_hub_with_fallback("rule", "fast_library")(by_token)
    inputs, backend = delta_inputs(1, 3, 2), Compiled()
    with tracing({}):
        results = torch.compile(lambda: bound(*inputs), backend=backend, fullgraph=True)()
    assert_close(results, bound(*inputs))
    assert backend.report.fused == {"gated_delta_rule": 1}
