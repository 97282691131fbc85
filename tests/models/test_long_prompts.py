import copy

import pytest
import torch
from compiled import Compiled
from numerics import assert_within_promise
from tiny_models import tiny_model, tokens

from ntcompile.runtime import IMPLEMENTATIONS, Plan
from ntcompile.runtime.device import device_info

pytestmark = pytest.mark.gpu
SETTINGS = {
    "llama": {"head_dim": 128},
    "mistral": {"head_dim": 64, "sliding_window": 2100},
    "gemma2": {"head_dim": 256, "attn_logit_softcapping": 50.0},
    "gpt_oss": {"num_local_experts": 2},
    "deepseek_v3": {"first_k_dense_replace": 2},
}


@pytest.fixture
def loaded_kernels(monkeypatch):
    names, load = [], Plan.load

    def record(plan, device):
        names.extend(launch.kernel.name for launch in plan.launches)
        return load(plan, device)

    monkeypatch.setattr(Plan, "load", record)
    for implementation in IMPLEMENTATIONS.values():
        monkeypatch.setattr(implementation, "plans", {})
    return names


@torch.no_grad()
@pytest.mark.parametrize("family", SETTINGS)
def test_lengths_on_both_sides_of_the_long_kernel(family, loaded_kernels):
    model = tiny_model(family, "eager", torch.bfloat16, **SETTINGS[family])
    exact = copy.deepcopy(model).double()
    if family == "gpt_oss":  # Its grouped products take no float64.
        exact.set_experts_implementation("eager")
    backend = Compiled(inductor=True)
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead")
    has_long_kernel = device_info(model.device).has_wgmma
    for length, is_long in ((2304, True), (700, False), (2501, True)):
        loaded_kernels.clear()
        for _ in range(3):  # The third replays a CUDA graph.
            prompt = tokens(2, length)
            results = [run(prompt, use_cache=False).logits for run in (compiled, model, exact)]
            assert_within_promise(*results)
        assert ("ntops_long_attention" in loaded_kernels) == (is_long and has_long_kernel)
    assert backend.report.fused["attention"] == 2 * backend.compiles
