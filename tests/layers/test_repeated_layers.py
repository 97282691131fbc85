"""Repeated layers are traced once, and Inductor gets the graph that it would have got anyway."""

import copy
import itertools
import random
from collections import Counter

import pytest
import torch
import transformers
from numerics import DEVICE, randn
from recurrences import delta_step
from tiny_models import tiny_model, tokens
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx_inner
from torch.testing import assert_close

from ntcompile._compat.transformers import cache_argument
from ntcompile.backend import compile_graph
from ntcompile.layers.repeats import choose_models


class Backend:
    """It keeps the calls in the final graph, and counts the layers that were dropped."""

    def __init__(self, inductor=False, disable=()):
        self.inductor, self.options = inductor, {"ntops.force": True, "ntops.disable": disable}
        self.calls, self.dropped = Counter(), 0

    def __call__(self, module, inputs):
        def keep(module, *args, **kwargs):
            passes = torch._inductor.config.joint_custom_pre_pass
            layers = passes.expansion.layers if passes.expansion else ()
            self.dropped += len(layers) - len({layer.model for layer in layers})
            calls = (n for n in module.graph.nodes if n.op == "call_function")
            self.calls += Counter(str(n.target) for n in calls if "ntcompile" in str(n.target))
            self.calls += Counter(
                str(n.args[0]) for n in module.graph.nodes if "auto_f" in n.name[:6]
            )
            if self.inductor:
                return compile_fx_inner(module, *args, **kwargs)
            module.recompile()
            return make_boxed_func(module.forward)

        with torch.compiler.config.patch(force_disable_caches=True):
            return compile_graph(
                module, inputs, None, self.options | {"shape_padding": False}, None, keep
            )


@torch.no_grad()
def check(model, call, dropped, inductor=False, **compile):
    """`call(function)` gives what to compare. It must be the same as with every layer traced."""
    backends = Backend(inductor), Backend(inductor, disable=["repeated_layers"])
    results = []
    for backend in backends:
        torch._dynamo.reset()
        results.append(
            call(torch.compile(copy.deepcopy(model), backend=backend, fullgraph=True, **compile))
        )
    assert_close(results[0], results[1], atol=0, rtol=0, check_stride=True)
    assert_close(results[0], call(copy.deepcopy(model)), atol=1e-3, rtol=1e-3)
    assert backends[0].calls == backends[1].calls
    assert (backends[0].dropped, backends[1].dropped) == (dropped, 0)
    return backends[0].calls


def states_of(cache):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_decode_step_with_a_static_cache(inductor):
    model, ids = tiny_model("llama", num_hidden_layers=7), tokens(1, 5)

    def step(function):
        cache = transformers.StaticCache(model.config, max_cache_len=200)
        model(ids[:, :4], **cache_argument(model, cache))
        return function(ids[:, 4:], **cache_argument(model, cache)).logits, states_of(cache)

    calls = check(model, step, dropped=2, inductor=inductor)
    assert (
        calls["ntcompile.cached_attention.default"] == 7 and calls["ntcompile.gemm.default"] == 29
    )


def test_a_prefill_that_returns_its_cache_and_has_dynamic_sizes():
    model, ids = tiny_model("qwen3", num_hidden_layers=6), tokens(2, 7)
    torch._dynamo.mark_dynamic(ids, 1)

    def prefill(function):
        output = function(ids)
        return output.logits, states_of(output[-1])

    assert check(model, prefill, dropped=2)["ntcompile.attention.default"] == 6


@pytest.mark.slow
def test_two_kinds_of_layer():
    kinds = (["sliding_attention"] * 2 + ["full_attention"]) * 4
    model, ids = tiny_model("gemma3_text", num_hidden_layers=12, layer_types=kinds), tokens(1, 9)
    check(model, lambda function: function(ids, use_cache=False).logits, dropped=6)


class Block(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.linear, self.norm = step, nn.Linear(16, 16), nn.RMSNorm(16)
        self.norm.weight.data.normal_()
        self.register_buffer("total", torch.randn(16))

    def forward(self, x, context):
        return self.step(self, x, context)


class Stack(nn.Module):
    """Its layers share a dict, which starts with the input and a scratch tensor."""

    def __init__(self, steps):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, steps))

    def forward(self, x, scratch):
        context, x = {"input": x, "scratch": scratch, "outputs": []}, x * 0.5
        for block in self.blocks:
            x = block(x, context)
        return x + context.get("kept", 1), context["outputs"], scratch


def residual(block, x, _):
    return x + block.linear(block.norm(x))


def post_norm(block, x, _):
    return block.norm(x + block.linear(x).relu())


def reads_the_input(block, x, context):
    return block.linear(x).tanh() + context["input"]


def writes_its_buffer(block, x, _):
    block.total.add_(x.sum(0))
    return block.linear(x).tanh() * block.total.tanh()


def has_a_result(block, x, context):
    context["outputs"].append(x := residual(block, x, context))
    return x


def keeps_a_value(block, x, context):
    context["kept"] = x = residual(block, x, context)
    return x


def reads_what_was_kept(block, x, context):
    return block.linear(x).tanh() + context.get("kept", 1)


def writes_the_scratch(block, x, context):
    return block.linear(x).tanh() + context["scratch"].add_(1)


def reads_the_scratch(block, x, context):
    return block.linear(x).tanh() + context["scratch"]


def carries_a_count(block, x, context):
    context["count"] = context.get("count", context["input"]) + 1
    return block.linear(x).tanh() * context["count"].cos()


def returns_a_slice(block, x, context):
    context["outputs"].append(block.linear(x)[:, ::2])
    return post_norm(block, x, context)


def has_no_weights(block, x, _):
    return x + x.sin()


STEPS = [
    *(residual, post_norm, reads_the_input, writes_its_buffer, has_a_result, keeps_a_value),
    *(reads_what_was_kept, writes_the_scratch, carries_a_count, returns_a_slice, has_no_weights),
    reads_the_scratch,
]


def run_stack(function):
    torch.manual_seed(1)
    *results, scratch = function(randn(2, 16), torch.zeros(16, device=DEVICE))
    return results, scratch, list(function.buffers())


@pytest.mark.parametrize(
    ("steps", "dropped"),
    [
        ([residual] * 8, 4),
        ([post_norm] * 8, 4),
        ([reads_the_input] * 8, 4),
        ([writes_its_buffer] * 8, 4),
        ([has_a_result] * 8, 4),
        ([has_no_weights] * 8, 4),
        ([carries_a_count] * 8, 2),
        ([residual, post_norm] * 6, 6),
        ([residual] * 5 + [post_norm] * 6 + [residual] * 5, 5),
        ([residual, keeps_a_value] + [reads_what_was_kept] * 8, 3),
        ([writes_the_scratch] * 8, 0),
        (
            [residual, reads_the_scratch] * 3
            + [residual, writes_the_scratch]
            + [residual, reads_the_scratch] * 3,
            0,
        ),
        ([returns_a_slice] * 8, 0),
        ([residual] * 5, 0),
    ],
    ids=lambda value: value if isinstance(value, int) else value[-1].__name__,
)
def test_stacks(steps, dropped):
    check(Stack(steps).to(DEVICE), run_stack, dropped)


def test_layers_that_differ_by_a_constant_are_not_alike():
    stack = Stack([residual] * 13).to(DEVICE)
    stack.blocks[6].norm.eps = 0.5
    check(stack, run_stack, dropped=5)


def test_a_graph_with_a_backward_is_traced_whole():
    backend, stack = Backend(), Stack([residual] * 6).to(DEVICE)
    run_stack(torch.compile(stack, backend=backend))[0][0].sum().backward()
    assert backend.dropped == 0 and all(b.linear.weight.grad is not None for b in stack.blocks)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(300 if metafunc.config.getoption("exhaustive") else 6))


@torch.no_grad()
def test_random_stacks(seed):
    draw = random.Random(seed)
    runs = [draw.choices(STEPS, k=draw.randint(1, 2)) * draw.randint(1, 6) for _ in range(3)]
    stack = Stack(list(itertools.chain(*runs))).to(DEVICE)
    compiled = torch.compile(copy.deepcopy(stack), backend=Backend(), fullgraph=True)
    assert_close(run_stack(compiled), run_stack(stack), atol=2e-3, rtol=2e-3)


def test_every_layer_has_a_kept_model_with_its_neighbours():
    draw = random.Random(0)
    for _ in range(2000):
        kinds = [-1, *draw.choices(range(draw.randint(1, 3)), k=draw.randint(0, 30)), -2]
        models = choose_models(kinds)
        kept = [index for index, model in enumerate(models) if model == index]
        short = [kinds[index] for index in kept]
        for index, model in enumerate(models[1:-1], 1):
            place = kept.index(model)
            assert model <= index and short[: place + 2][-4:] == kinds[: index + 2][-4:]
    assert len(set(choose_models([-1, *[0] * 64, -2]))) == 6


class Recurrent(nn.Module):
    """As in the engine, every state is gathered before the layers and stored after them."""

    class Layer(nn.Linear):
        def forward(self, x, state):
            heads = super().forward(x).unflatten(1, (2, 4)).sigmoid()
            output, new = delta_step(heads, heads, heads, -heads[..., 0], heads[..., 1], state)
            state.copy_(new)
            return x + output.flatten(1)

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(self.Layer(8, 8) for _ in range(8))

    def forward(self, x, pools, rows):
        states = [pool[rows] for pool in pools]
        for layer, state in zip(self.layers, states):
            x = layer(x, state)
        for pool, state in zip(pools, states):
            pool[rows] = state
        return x * 2


def test_layers_with_pools_of_states():
    x, pools, rows = randn(2, 8), list(randn(8, 3, 2, 4, 4)), torch.tensor([2, 0], device=DEVICE)

    def call(function):
        copies = [pool.clone() for pool in pools]
        return function(x, copies, rows), copies

    check(Recurrent().to(DEVICE), call, dropped=3)
