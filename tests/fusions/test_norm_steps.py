"""The sums, scales and gates between the matmuls of Gemma and OLMo."""

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check, wide
from numerics import randn
from spellings import RMS_NORMS
from tiny_models import tiny_model

from ntcompile.ops import Gemm

norm = RMS_NORMS["llama"]
BF16 = {"dtype": torch.bfloat16}


def launches(compiled):
    found = (o for o in compiled.report.coverage if o.runner != "view")
    return {o.name.removeprefix("ntcompile."): o.calls for o in found}


def inputs(rows):
    """Two branches, a residual, three weights of norms, a scalar and a matrix."""
    streams = (randn(rows, 1, 32, **BF16) for _ in range(3))
    return *streams, randn(3, 32, **BF16), randn(1, **BF16), randn(48, 32, scale=0.2, **BF16)


def scaled_sandwich(a, b, r, w, scalar, matrix):
    total = r + norm(a, w[0])
    total *= scalar
    return F.linear(norm(total, w[1]), matrix), total


def scaled_sum(a, b, r, w, scalar, matrix):
    return F.linear(norm(total := scalar[0] * (a + r), w[1]), matrix), total


def sum_after_a_norm(a, b, r, w, scalar, matrix):
    return F.linear(total := r + norm(a, w[0]), matrix), total


def sum_after_a_layer_norm(a, b, r, w, scalar, matrix):
    return F.linear(F.layer_norm(a, (32,), w[0], w[1]) + r, matrix)


def several_norms(a, b, r, w, scalar, matrix):
    total = r + norm(a, w[0])
    first = F.linear(norm(total, w[1]), matrix)
    return first, F.linear(norm(total.flatten(0, 1), w[2]) * 0.3, matrix), norm(total, w[0])


def two_branches(a, b, r, w, scalar, matrix):
    total = (r + norm(norm(a, w[0]) + norm(b, w[1]), w[2])) * scalar
    return F.linear(norm(total, w[0]), matrix), total


def scaled_norm_of_a_sum(a, b, r, w, scalar, matrix):
    total = ((r + norm(a, w[0])) + b) / 2**0.5
    return F.linear(norm(total, w[1]) * scalar, matrix), total


def per_layer_input(a, b, r, w, scalar, matrix):
    return F.gelu(F.linear(a, matrix[:32]), approximate="tanh") * b


def soft_cap(a, b, r, w, scalar, matrix):
    return torch.tanh(F.linear(a, matrix) / 3) * 3


def gate_for_each_row(a, b, r, w, scalar, matrix):
    return r + torch.sigmoid(b[..., :1]) * F.linear(a, matrix[:32])


FUSED = {
    scaled_sandwich: {"gemm": 1},
    scaled_sum: {"gemm": 1},
    sum_after_a_norm: {"gemm": 1},
    sum_after_a_layer_norm: {"gemm": 1},
    several_norms: {"gemm": 2},
    two_branches: {"gemm": 1, "norm": 1},
    scaled_norm_of_a_sum: {"gemm": 1, "norm": 1},
    per_layer_input: {"gemm": 1},
    soft_cap: {"gemm": 1},
    gate_for_each_row: {"gemm": 1},
}


@pytest.mark.parametrize(
    ("block", "rows"), [(block, 1 + index % 3) for index, block in enumerate(FUSED)]
)
def test_nothing_is_left_between_the_matmuls(block, rows):
    compiled = check(block, *inputs(rows))
    assert launches(compiled) == FUSED[block], compiled.reasons


def test_a_matmul_after_two_branches_repeats_no_sum():
    (graph,) = check(two_branches, *inputs(1)).graphs
    (call,) = (Gemm.from_arguments(node.args) for node in graph if node.target is Gemm.overload)
    assert call.prologue.as_op(call.x).is_plain and call.prologue.residual is None


@pytest.mark.parametrize("block", [scaled_sandwich, sum_after_a_norm, several_norms])
def test_many_rows_take_one_launch_of_the_norm(block):
    assert launches(check(block, *inputs(70))).keys() == {"norm", "aten.mm"}


def test_symbolic_rows_through_inductor():
    def marked(a, b, r, *rest):
        for stream in (a, b, r):
            torch._dynamo.mark_dynamic(stream, 0)
        return compiled(a, b, r, *rest)

    compiled = torch.compile(several_norms, backend=(backend := Compiled(inductor=True)))
    for rows in (2, 40):
        assert_same_function(marked, several_norms, *inputs(rows))
    assert backend.compiles == 1 and launches(backend) == {"gemm": 2}


def also_unscaled(a, b, r, w, scalar, matrix):
    total = r + norm(a, w[0])
    return F.linear(norm(total * scalar, w[1]), matrix), total


LOOK_ALIKES = {
    "the_unscaled_sum_is_used": also_unscaled,
    "a_scale_for_each_row": lambda a, b, r, w, s, m: F.linear(
        norm((r + norm(a, w[0])) * b[..., :1], w[1]), m
    ),
    "a_divided_number": lambda a, b, r, w, s, m: F.linear(
        torch.div(2, norm(a.exp(), w[0].exp())), m
    ),
    "a_wider_scale": lambda a, b, r, w, s, m: norm((r + norm(a, w[0])) * wide(s), w[1]),
    "a_row_after_the_norm": lambda a, b, r, w, s, m: F.linear(norm(a, w[0]) + w[1], m),
    "a_difference": lambda a, b, r, w, s, m: F.linear(torch.add(r, norm(a, w[0]), alpha=-1), m),
    "the_norm_twice": lambda a, b, r, w, s, m: F.linear((y := norm(a, w[0])) + y, m),
    "another_eps": lambda a, b, r, w, s, m: (
        norm(total := r + norm(a, w[0]), w[1]),
        F.rms_norm(total, (32,), w[2], 0.5),
    ),
    "a_norm_of_halves": lambda a, b, r, w, s, m: (
        norm(total := r + norm(a, w[0]), w[1]),
        norm(total.view(-1, 16), w[2, :16]),
    ),
    "a_gate_for_each_column": lambda a, b, r, w, s, m: w[0].sigmoid() * F.linear(a, m[:32]),
    "a_gate_for_each_head": lambda a, b, r, w, s, m: (
        b.view(-1, 4, 8)[..., :1].sigmoid() * F.linear(a, m[:32]).view(-1, 4, 8)
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_keeps_its_own_step(name):
    compiled = check(LOOK_ALIKES[name], *inputs(2))
    left = launches(compiled)
    assert left.keys() - {"gemm", "norm"} or left["norm"] == 2, left


@pytest.mark.parametrize("block", [scaled_sandwich, sum_after_a_norm, several_norms, two_branches])
def test_training_keeps_what_the_backward_reads(block):
    a, b, r, w, scalar, matrix = inputs(3)
    scalar.requires_grad_(block is scaled_sandwich)
    compiled = check(block, a.requires_grad_(), b, r, w.requires_grad_(), scalar, matrix)
    assert compiled.norms
    for call in compiled.norms:
        assert not (call.scale or call.addend or call.siblings or call.residual_norm)


_GEMMA_4 = {"head_dim": 16, "global_head_dim": 16, "final_logit_softcapping": 3.0}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMAS = {
    "per_layer_inputs": {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 128},
    "experts": {"hidden_size_per_layer_input": 0, "enable_moe_block": True, **_EXPERTS},
}


@pytest.mark.parametrize("name", GEMMAS)
@torch.no_grad()
def test_gemma_4_leaves_nothing_from_its_attention_to_its_logits(name):
    settings = _GEMMA_4 | GEMMAS[name] | {"layer_types": ["full_attention"]}
    model = tiny_model("gemma4_text", "eager", torch.float32, num_hidden_layers=1, **settings)
    model.set_experts_implementation("batched_mm")
    (layer,) = model.model.layers
    layer.layer_scalar.fill_(0.7)
    layer.self_attn.forward = lambda hidden_states, **_: (hidden_states, None)

    def step(hidden, per_layer_input):
        return model.lm_head(model.model.norm(layer(hidden, per_layer_input)))

    given, backend = (randn(1, 1, 64), randn(1, 1, 8)), Compiled()
    actual = torch.compile(step, backend=backend, fullgraph=True)(*given)
    torch.testing.assert_close(actual, step(*given))
    # One norm stands before the attention that is left out.
    others = {"gemm": 4, "norm": 2, "routed_experts": 1}
    assert launches(backend) == (others if name == "experts" else {"gemm": 5, "norm": 1})
