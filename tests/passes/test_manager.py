"""The registry's switches, counts and reasons, and rules that are kept out of the way."""

import dataclasses
import warnings

import pytest
import torch
from compiled import Compiled, check
from numerics import DEVICE, randn
from spellings import ATTENTIONS, RMS_NORMS, SILU_GATES
from torch._higher_order_ops.foreach_map import foreach_map
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from ntcompile.errors import BugWarning
from ntcompile.fx.editing import Editor
from ntcompile.passes import descent, manager, ranking
from ntcompile.passes.registry import RULES, SWITCHES

norm, gate = RMS_NORMS["llama"], SILU_GATES["silu"]


@pytest.mark.parametrize(
    "view", [torch.flatten, torch.t, lambda y: y.chunk(2)[0].view(torch.int32)]
)
def test_a_copy_of_a_fused_result_stays_a_copy(view):
    def function(x, w):
        y, z = norm(x, w), gate(x, x.sin())
        return y.flatten(), y.clone(), z, view(z).clone().view(z.dtype)

    check(function, randn(4, 16), randn(16), fused={"rms_norm": 1, "silu_mul": 1})


def block(x, w):
    return gate(norm(x + x.sin(), w), norm(x.cos(), w))


def test_rules_are_listed_in_the_order_of_their_stages():
    stages = [rule.stage for rule in RULES]
    assert stages == sorted(stages)


@pytest.mark.parametrize("moment", ["match", "rewrite"])
def test_a_rule_that_raises_loses_only_its_subgraphs(moment, monkeypatch):
    def faulty(match):
        def match_or_raise(node):
            if (found := match(node)) is None:
                return None

            def rewrite(edit):
                found.rewrite(edit)
                raise KeyError("half way")

            return dataclasses.replace(found, rewrite=rewrite) if moment == "rewrite" else 1 / 0

        return match_or_raise

    rules = [
        dataclasses.replace(r, match=faulty(r.match)) if r.name == "rms_norm" else r for r in RULES
    ]
    monkeypatch.setattr(manager, "RULES", rules)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        inputs = randn(4, 16), randn(16)
        compiled = check(block, *inputs, fused={"silu_mul": 1}, declined="a bug in ntcompile")
    (warning,) = (w for w in caught if w.category is BugWarning)
    assert "bug in ntcompile: its rule `rms_norm`" in str(warning.message)
    assert not compiled.calls["ntcompile.norm"]


def test_a_fusion_is_counted_and_has_a_switch():
    inputs = randn(4, 16), randn(16)
    assert check(block, *inputs).report.fusions == {"residual_norm": 1}
    report = check(block, *inputs, options={"ntops.disable": ["residual_norm"]}).report
    (miss,) = report.declined
    assert not report.fusions and report.fused["rms_norm"] == 2
    assert miss.pattern == "residual_norm" and "spellings.py:" in miss.source


def test_no_rule_that_is_switched_off_looks_at_the_graph(monkeypatch):
    def watched(rule):
        return dataclasses.replace(rule, match=lambda node: asked.add(rule.name))

    def attend(x, w):
        return ATTENTIONS["sdpa"](*[block(x, w)] * 3) @ x.mT

    asked, inputs = set(), (randn(1, 2, 4, 16), randn(16))
    monkeypatch.setattr(manager, "RULES", list(map(watched, RULES)))
    check(attend, *inputs, fused={})
    assert {"attention", "rms_norm", "linear", "outer_product"} <= asked
    asked.clear()
    check(attend, *inputs, fused={}, options={"ntops.disable": SWITCHES})
    assert not asked


@pytest.mark.parametrize("name", ["gqa", "masks", "attention_layout", "block_mask"])
def test_a_rule_that_fuses_nothing_has_a_switch(name):
    def attend(q, k, v, padding):
        visible = torch.ones(3, 140, dtype=torch.bool, device=DEVICE).tril(137) & padding
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = (q @ k.mT).masked_fill(~visible, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).contiguous()

    inputs = randn(1, 4, 3, 16), randn(1, 2, 140, 16), randn(1, 2, 140, 16), randn(140) > -1
    with_it, without = (
        check(attend, *inputs, fused={"attention": 1}, options={"ntops.disable": names})
        for names in ([], [name])
    )
    assert with_it.calls != without.calls
    assert [miss.pattern for miss in without.report.declined] == [name]


def test_a_fusion_that_is_nearly_made_has_a_reason():
    inputs = randn(4, 16), randn(16)
    check(lambda x, w: norm(x + w, w), *inputs, declined="the residual is broadcast")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_call_that_a_library_runs_faster(dynamic, monkeypatch):
    monkeypatch.setattr(ranking, "library_reason", lambda call, inside_op=False: "it is faster")
    inputs = [randn(2, 2, 8, 16) for _ in range(3)]
    options = {"ntops.force": False}
    compiled = check(ATTENTIONS["sdpa"], *inputs, fused={}, dynamic=dynamic, options=options)
    # With symbolic sizes the op stays, and chooses again for each call.
    assert compiled.calls["ntcompile.attention"] == dynamic
    assert [miss.reason.startswith("it is faster") for miss in compiled.report.declined] == [True]


def test_a_subgraph_that_must_stay_pointwise():
    def gates(gates, ups):
        return foreach_map(gate, gates, ups)

    inputs = [[randn(4, 8), randn(5)] for _ in range(2)]
    backend = Compiled(inductor=True)
    torch.testing.assert_close(
        torch.compile(gates, backend=backend)(*inputs), list(map(gate, *inputs))
    )
    assert "foreach_map" in backend.reasons


def test_a_branch_is_fused():
    def branches(x):
        return torch.cond(x.sum() > 0, lambda x: gate(x, x.sin()), lambda x: x.cos(), (x,))

    check(branches, randn(4, 8).abs(), fused={"silu_mul": 1})


def test_a_declared_range_stays_whole():
    compiled = torch.compile(lambda x: ATTENTIONS["sdpa"](x, x, x), backend=(backend := Compiled()))
    for size in (16, 272):
        x = randn(1, 2, 8, size)
        torch._dynamo.mark_dynamic(x, 3, min=8, max=512)
        # On a GPU, SDPA's own choice of a kernel guards on the head size under any backend.
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            warnings.filterwarnings("ignore", "no kernel of ntcompile")
            torch.testing.assert_close(
                compiled(x), ATTENTIONS["sdpa"](x, x, x), atol=1e-4, rtol=1e-4
            )
    assert backend.compiles == 1 and backend.report.fused == {"attention": 1}


@pytest.mark.parametrize(
    ("rows", "labels", "is_fused"),
    [
        (None, {}, False),
        ({}, None, False),
        ({"min": 2, "max": 64}, {"min": 2, "max": 32}, False),
        ({"min": 2, "max": 64}, {"min": 2, "max": 64}, True),
        ({"min": 2, "max": 64}, {}, True),
    ],
)
def test_sizes_are_taken_as_equal_only_if_their_marks_allow(rows, labels, is_fused):
    def loss(x, w, index):  # A gather takes fewer labels than there are rows, too.
        return (x @ w.T).log_softmax(1).gather(1, index[:, None])

    x, w, index = randn(8, 16), randn(40, 16), torch.arange(8, device=DEVICE)
    for tensor, bounds in ((x, rows), (index, labels)):
        if bounds is not None:
            torch._dynamo.mark_dynamic(tensor, 0, **bounds)
    compiled = torch.compile(loss, backend=(backend := Compiled()))
    torch.testing.assert_close(compiled(x, w, index), loss(x, w, index))
    assert backend.report.fused["linear_cross_entropy"] == is_fused, backend.reasons


def _chain(step, x, length=400):
    for _ in range(length):
        x = step(x)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:1, :1].squeeze().softmax(-1),
        lambda x: (x[0, 0] != 0).sum() + x[0, 0] * torch.rsqrt(x[0, 0].square().mean(-1) + 1),
        lambda x: x * torch.sqrt(torch.tensor(1.0) / torch.tensor(0.0) + 1).reciprocal(),
        lambda x: x * torch.rsqrt(torch.tensor(-1.0)).nan_to_num(),
        lambda x: _chain(lambda total: x[0, 0].abs() + total, x.new_zeros(()), 200).sqrt(),
        lambda x: _chain(torch.neg, x) * torch.sigmoid(x),
        lambda x: torch.view_as_real(
            torch.view_as_complex(x.repeat(1, 600).view(-1, 2))
            * torch.full((19200,), 1j, device=DEVICE)
        ).flatten(),
    ],
    ids=["softmax", "count", "one_over_zero", "imaginary", "long_sum", "long_signs", "long_row"],
)
def test_what_only_looks_like_a_pattern_compiles(function):
    check(function, randn(4, 16), fused={})


def test_descent_still_decomposes_the_matmuls_that_we_leave():
    """Inductor does that on any device but a CPU."""
    with FakeTensorMode():
        inputs = torch.empty(1, 8, device="meta"), torch.empty(8, 4, device="meta")
    graph = make_fx(torch.mm, tracing_mode="fake")(*inputs).graph
    (matmul,) = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    descent.match.match(matmul).rewrite(edit := Editor(matmul))
    edit.commit()
    assert [node.name for node in graph.nodes][-3:] == ["mul_tensor", "sum_dim_int_list", "output"]
