"""A training step keeps its fusions and its gradients under settings that are PyTorch's own."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from compiled import check
from numerics import DEVICE, randn
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ntcompile.generation.compiled import Backend, CompiledStep

SETTINGS = {
    "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "memory_budget": lambda: functorch_config.patch(activation_memory_budget=0.5),
    "no_memory_budget": lambda: functorch_config.patch(activation_memory_budget=0.0),
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
}


def step(x, qkv, packed, head, labels):
    q, k, v = F.linear(F.rms_norm(x, [32], eps=1e-5), qkv).view(2, 7, 3, 2, 16).unbind(2)
    heads = (tensor.transpose(1, 2) for tensor in (q, k, v))
    x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
    gate, up = F.linear(x, packed).chunk(2, -1)
    return F.cross_entropy(F.linear(F.silu(gate) * up, head).flatten(0, 1), labels)


def check_step(function):
    weights = (randn(rows, 32, scale=0.2) for rows in (96, 64, 50))
    inputs = [tensor.requires_grad_() for tensor in (randn(2, 7, 32), *weights)]
    labels = torch.randint(50, (14,), device=DEVICE)
    fused = {"rms_norm": 1, "attention": 1, "silu_mul": 1, "linear_cross_entropy": 1}
    return check(function, *inputs, labels, fused=fused)


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_training_step(setting):
    with SETTINGS[setting]():
        check_step(step)


@pytest.mark.parametrize(
    ("saved", "attentions"), [("scaled_dot_product", 1), ("aten.mm", 2), ("aten.mul", 2)]
)
def test_a_checkpoint_policy_holds_under_a_memory_budget(saved, attentions):
    def policy(_, op, *args, **kwargs):
        return saved in str(op)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def checkpointed(*inputs):
        return checkpoint(step, *inputs, use_reentrant=False, context_fn=contexts)

    with functorch_config.patch(activation_memory_budget=0.05):
        assert check_step(checkpointed).calls["ntcompile.attention"] == attentions


def test_steps_that_are_traced_at_once_leave_dynamos_settings_alone():
    class Slow(Backend):
        def compile(self, module, inputs):
            if not later:  # The other call begins now, and ends last.
                later.append(pool.submit(steps[1].bind, randn(2)))
            time.sleep(0.5)
            return module.forward

    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    later, device = [], torch.device(DEVICE)
    steps = [CompiledStep(lambda x: x + 1, Slow("eager"), "a step", key, device) for key in "ab"]
    with ThreadPoolExecutor(1) as pool:
        steps[0].bind(randn(2))
        later[0].result()
        assert torch._dynamo.config.automatic_dynamic_shapes, "a patch has stayed"
        assert check(broken, randn(2), fullgraph=False).compiles == 2
