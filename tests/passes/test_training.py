"""What a training program can observe of an attention, besides its values."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, check
from numerics import DEVICE, assert_within_promise, randn
from spellings import ATTENTIONS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

ONE = {"attention": 1}
sdpa = F.scaled_dot_product_attention
COMPOSITE, FUSED = (2, 8, 16), (1, 2, 8, 16)


@pytest.fixture
def composite_sdpa():
    """Unlike the fused kernels, it does not save its output, and has a second derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def qkv(shape, dtype=torch.float32):
    return [randn(*shape).to(dtype).requires_grad_() for _ in range(3)]


def check_steps(steps, function, inductor=False, fused=ONE):
    """`steps(function, dtype)` gives gradients. They must be eager's, with eager's strides."""
    backend, runs = Compiled(inductor), []
    for way, dtype in (
        (torch.compile(function, backend=backend, fullgraph=True), torch.float32),
        (function, torch.float32),
        (function, torch.float64),
    ):
        torch.manual_seed(0)
        runs.append(steps(way, dtype))
    for actual, eager, exact in zip(*runs):
        assert_within_promise(actual, eager, exact)
        assert actual.squeeze().stride() == eager.squeeze().stride()
    assert backend.report.fused == fused, backend.reasons
    return backend


def saving_attention(q, k, v, block=sdpa, saved="attention"):
    def policy(_, op, *args, **kwargs):
        return saved in str(op)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return checkpoint(block, q, k, v, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (saving_attention, COMPOSITE),
        (ATTENTIONS["masked_fill"], FUSED),
        (lambda q, k, v: ATTENTIONS["matmul"](q, k, v).transpose(1, 2).contiguous(), FUSED),
        (ATTENTIONS["sdpa"], COMPOSITE),
    ],
    ids=["checkpointed", "spelled_out", "transposed", "sdpa"],
)
@pytest.mark.usefixtures("composite_sdpa")
def test_the_caller_writes_to_the_output(function, shape):
    compiled, inputs = torch.compile(function, backend=(backend := Compiled(True))), qkv(shape)
    untouched, output = compiled(*inputs), compiled(*inputs)
    output += (seed := randn(*output.shape))
    gradients = [
        torch.autograd.grad(end, inputs, seed) for end in (output, untouched, function(*inputs))
    ]
    torch.testing.assert_close(gradients[0], gradients[1], rtol=0, atol=0)
    torch.testing.assert_close(gradients[0], gradients[2])
    assert backend.report.fused == ONE


def test_the_caller_reuses_a_query_that_eager_has_scaled():
    def steps(attend, dtype):
        q, *inputs = qkv(FUSED, dtype)
        output = attend(buffer := q.detach().clone(), *inputs)
        buffer.zero_()
        return torch.autograd.grad(output.square().sum(), inputs)

    check_steps(steps, ATTENTIONS["scaled_first"])


def test_what_eager_saves_is_not_copied():
    compiled = check(ATTENTIONS["sdpa_causal"], *qkv(FUSED, torch.bfloat16), fused=ONE)
    assert not compiled.calls["aten.maximum"] and not compiled.calls["aten.clone"]


@pytest.mark.usefixtures("composite_sdpa")
def test_the_program_writes_to_the_output():
    def residual(q, k, v):
        output = sdpa(q, k, v)
        output += q
        return output

    check(residual, *qkv(COMPOSITE), fused=ONE)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("shape", [COMPOSITE, FUSED])
def test_gradients_have_eagers_strides(shape, grouped):
    def steps(attend, dtype):
        inputs = qkv((*shape[:-3], 4 if grouped else 2, 8, 16), dtype)[:1] + qkv(shape, dtype)[:2]
        return torch.autograd.grad(attend(*inputs).square().sum(), inputs)

    check_steps(steps, lambda q, k, v: sdpa(q, k, v, enable_gqa=grouped))


@torch._dynamo.config.patch(trace_autograd_ops=True)
@pytest.mark.usefixtures("composite_sdpa")
def test_second_derivatives():
    def penalty(q, k, v):
        output = sdpa(q, k, v, is_causal=True)
        return torch.autograd.grad(output.square().sum(), q, create_graph=True)[0] + 0 * (q + k + v)

    def steps(function, dtype):
        inputs = qkv(COMPOSITE, dtype)
        return [torch.autograd.grad(function(*inputs).square().sum(), inputs[0])[0].contiguous()]

    assert "create_graph" in check_steps(steps, penalty, fused={}).reasons


@pytest.mark.parametrize("trained", range(2))
def test_a_row_with_no_key_spoils_no_other_gradient(trained):
    hidden = torch.arange(8, device=DEVICE)[:, None].expand(8, 8) == 2

    def attend(q, k, v):
        return ((q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v).nan_to_num()

    inputs = [randn(*FUSED).requires_grad_(place == trained) for place in range(3)]
    check(attend, *inputs, fused=ONE)


@pytest.mark.parametrize(("saves", "forwards"), [(True, 1), (False, 2)])
def test_a_checkpoint_policy_that_saves_sdpa_saves_our_attention(saves, forwards):
    def policy(_, op, *args, **kwargs):
        keeps = saves and "scaled_dot_product" in str(op)
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    def block(x):
        return sdpa(x.sin(), x.cos(), x * 2, is_causal=True).tanh()

    def model(x):
        return checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    assert check(model, qkv(FUSED)[0], fused=ONE).calls["ntcompile.attention"] == forwards


def test_a_checkpoint_recomputes_nothing_from_a_result_that_the_caller_may_write_to():
    def block(q, k, v):
        merged = sdpa(q, k, v).transpose(1, 2).flatten(2).clone()
        return merged, merged.relu().sin()

    def steps(function, dtype):
        inputs = [randn(*FUSED).to(dtype).requires_grad_() for _ in range(3)]
        merged, activated = function(*inputs)
        merged.add_(1)
        return torch.autograd.grad(activated.sum(), inputs)

    check_steps(steps, lambda q, k, v: saving_attention(q, k, v, block), inductor=True)


def _spelled_out(q, k, v):
    return (q @ k.mT * 0.3).softmax(-1) @ v


@pytest.mark.usefixtures("composite_sdpa")
@pytest.mark.parametrize("attend", [sdpa, _spelled_out])
@pytest.mark.parametrize(
    ("saved", "trained", "overwritten"),
    [("bmm", "v", "qkv"), ("bmm", "qv", "q"), ("bmm", "k", "k"), ("nothing", "v", "v")],
)
def test_a_checkpoint_reads_no_operand_again_that_eagers_gradients_do_without(
    attend, saved, trained, overwritten
):
    def steps(function, dtype):
        inputs = {name: randn(*FUSED).to(dtype).requires_grad_(name in trained) for name in "qkv"}
        output = function(*inputs.values())
        for name in overwritten:
            inputs[name].detach().fill_(1)
        return torch.autograd.grad(output.square().sum(), [inputs[name] for name in trained])

    def model(q, k, v):
        # Eager's checkpoint would refuse a changed argument, so the block takes none.
        return saving_attention(None, None, None, lambda *_: attend(q + 1, k + 1, v + 1), saved)

    check_steps(steps, model, inductor=trained == "v" and saved == "bmm")


@pytest.mark.usefixtures("composite_sdpa")
@pytest.mark.parametrize("attend", [sdpa, _spelled_out])
@pytest.mark.parametrize("saved", ["bmm", "nothing"])
def test_a_checkpoint_copies_no_operand_that_eagers_gradients_read(attend, saved):
    def block(q, k, v):
        return attend(q + 1, k + 1, v + 1).sin()

    model = functools.partial(saving_attention, block=block, saved=saved)
    assert not check(model, *qkv(FUSED), fused=ONE).calls["aten.maximum"]


@pytest.mark.parametrize("overwritten", ["threshold", "padding"])
def test_a_checkpoint_recomputes_a_counted_product_without_what_only_the_count_reads(overwritten):
    def model(x, weight, threshold, padding):
        def block(x):
            y = (x @ weight).relu()
            return y.sin(), ((y > threshold) & ~padding[:, None]).sum(0)

        return checkpoint(block, x, use_reentrant=False)

    def steps(function, dtype):
        x, weight = (randn(16, 16).to(dtype).requires_grad_() for _ in range(2))
        counted = {"threshold": randn(16).to(dtype), "padding": randn(16) > 0}
        activated, _ = function(x, weight, *counted.values())
        counted[overwritten].fill_(1)
        return torch.autograd.grad(activated.sum(), (x, weight))

    backend = check_steps(steps, model, fused={"matmul_nnz": 1})
    assert backend.calls["aten.maximum"] == 2  # The factors, which eager reads too, are not copied.
