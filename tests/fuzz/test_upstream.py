"""The oracle with real compilers: each listed bug is still there, and a planted one is no such."""

import pytest
import torch

from fuzz.compare import FAILED, PASSED, UPSTREAM, check
from fuzz.differences import WARNED
from fuzz.program import Program
from fuzz.upstream import BUGS
from ntcompile.patterns.attention import preserve_sdpa

XY = {"x": "randn(0, 4, 8)", "y": "randn(1, 4, 8)"}
GRADIENT = "torch.autograd.grad((u * y).sum(), x, create_graph=True)[0]"
EXAMPLES = {
    "a declared range is refused": {
        "body": ["t = x.view(32)"],
        "before": ["torch._dynamo.mark_dynamic(x, 0, min=2, max=64)"],
    },
    "the backward saves what eager's does not": {
        "body": ["t = x * (y + 1)"],
        "trained": ["x"],
        "after": ["y.detach().fill_(1)"],
    },
    "an output is a view that cannot be written to": {
        "inputs": {name: f"randn({seed}, 1, 2, 4, 264)" for seed, name in enumerate("qkv")},
        "body": ["t = F.scaled_dot_product_attention(q, k, v)"],  # Too wide to be fused.
        "trained": ["q"],
        "checkpoint": "use_reentrant=False",
        "after": ["outputs[0].add_(1)"],
        "codegen": True,
    },
    "there is no second derivative": {
        "body": ["u = x.sin()", "torch._dynamo.graph_break()", f"t = {GRADIENT}"],
        "trained": ["x"],
    },
    "a second derivative is left out of a sum": {
        "body": ["u = (x @ y.T @ y).sin()", "torch._dynamo.graph_break()", f"t = {GRADIENT} + x"],
        "trained": ["x"],
    },
    "no recomputed value equals the rounded maximum": {
        "dtype": "bfloat16",
        "body": ["u = x / 0.7", "t = u - u.amax(-1, keepdim=True)"],
        "trained": ["x"],
        "codegen": True,
    },
    "the backward reads an input after the forward wrote to it": {
        "body": ["u = y + 1", "t = x * u", "y.mul_(2)"],
        "trained": ["x"],
    },
    "a write changes a gradient's layout": {
        "body": ["u = x * y", "t = u.T.expand(2, -1, -1)", "u.add_(y)"],
        "trained": ["x"],
    },
    "a write to an expanded tensor is lost": {
        "body": ["e = x[None].expand(2, 4, 8)", "e[..., :1].zero_()", "t = x * y"],
    },
    "inputs of dynamic size that share memory cannot be written to": {
        "inputs": XY | {"y": "x.detach()"},
        "body": ["x.mul_(2)", "t = x + y"],
        "options": {"dynamic": True},
    },
}


@pytest.mark.parametrize("name", [bug.name for bug in BUGS])
def test_each_listed_bug_excuses_its_example(name):
    fields = {"inputs": XY, "outputs": ["t"]} | EXAMPLES[name]
    codegen = fields.pop("codegen", False)
    verdict = check(Program(**fields), codegen, confirm=False)
    if verdict.status == PASSED and torch.__version__ >= "2.12":
        pytest.skip("fixed since the oldest supported torch")
    if verdict.status == PASSED and codegen and torch.cuda.is_available():
        pytest.skip("only Inductor's C++ has it")
    assert (verdict.status, verdict.kind) == (UPSTREAM, name), verdict.detail


def test_a_rule_that_raises_fails_beside_a_listed_bug(monkeypatch):
    monkeypatch.setattr(preserve_sdpa, "require_heads", lambda *_: 1 / 0)
    program = Program(inputs=XY, outputs=["t", "a"], **EXAMPLES["a declared range is refused"])
    attention = "a = F.scaled_dot_product_attention(y, y, y)"
    verdict = check(program.but(body=[*program.body, attention]))
    assert (verdict.status, verdict.kind) == (FAILED, WARNED)
