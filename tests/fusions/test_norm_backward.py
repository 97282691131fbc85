"""An RMSNorm's two gradients in one kernel, and backwards that only look like that."""

import pytest
import torch
from compiled import Compiled, check, wide
from numerics import DTYPES, randn
from spellings import RMS_NORMS
from torch.utils.checkpoint import checkpoint

llama = RMS_NORMS["llama"]
FUSED_SPELLINGS = ["llama", "cast_last", "wide_weight", "gemma", "functional", "swapped"]
FUSED_SPELLINGS += ["times_itself", "sum", "divided", "power"]


def trained(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype).requires_grad_()


def after_matmul(norm):
    return lambda x, first, w: norm(x @ first, w)


def inputs(dtype=torch.float32, rows=(2, 9)):
    return trained(*rows, 24, dtype=dtype), trained(24, 40, dtype=dtype), trained(40, dtype=dtype)


def made(compiled):
    count = compiled.report.fusions["rms_norm_backward"]
    assert compiled.calls["ntcompile.rms_norm_backward"] == count
    return count


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUSED_SPELLINGS)
def test_spellings(name, dtype):
    compiled = check(after_matmul(RMS_NORMS[name]), *inputs(dtype), gone=["aten.sum"])
    assert made(compiled) == 1, compiled.reasons


def layers(x, first, w, q, k, v, block=lambda function, *operands: function(*operands)):
    def layer(hidden, w):
        normed = llama(hidden, w)
        return hidden + (normed @ q) * (normed @ k).tanh() + normed @ v

    return block(layer, block(layer, x @ first, w), 2 * w)


def layer_inputs(dtype):
    return *inputs(dtype), *(randn(40, 40, dtype=dtype, scale=0.1) for _ in "qkv")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_adds_the_gradients_of_the_residual_and_of_each_use(dtype, dynamic):
    compiled = check(layers, *layer_inputs(dtype), inductor=not dynamic, dynamic=dynamic)
    calls = [n for n in compiled.graphs[1] if "rms_norm_backward" in str(n.target)]
    assert made(compiled) == 2, compiled.reasons
    assert all(len(call.args[2]) == 3 and call.args[3] is not None for call in calls)


def test_a_last_norm_does_not_wait_for_the_gradient_of_the_layer_before():
    def model(x, first, w, second):
        hidden = x @ first
        return llama(hidden + llama(hidden, w) @ second, 2 * w)

    compiled = check(model, *inputs(), randn(40, 40, scale=0.1))
    assert made(compiled) == 2, compiled.reasons


def test_checkpointed():
    def recomputed(function, *operands):
        return checkpoint(function, *operands, use_reentrant=False)

    compiled = check(lambda *operands: layers(*operands, recomputed), *layer_inputs(torch.bfloat16))
    assert made(compiled) == 2, compiled.reasons


def test_a_frozen_weight_is_left_to_inductor():
    x, first, w = inputs()
    assert not made(check(after_matmul(llama), x, first, w.detach(), fused={"rms_norm": 1}))


class Edited(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, edit):
        context.save_for_backward(x, w)
        context.edit = edit
        return llama(x, w)

    @staticmethod
    def backward(context, grad):
        x, w = context.saved_tensors
        factor = torch.rsqrt(
            wide(x).square().mean(-1, keepdim=True) + context.edit.get("eps", 1e-3)
        )
        scaled = grad * w
        mean = (scaled * x).sum(-1, keepdim=True) / context.edit.get("count", x.shape[-1])
        x_grad = scaled * factor - x * mean * factor ** context.edit.get("power", 3)
        return x_grad, (grad * x * factor * context.edit.get("gain", 1)).sum((0, 1)), None


@pytest.mark.parametrize(
    "edit", [{}, {"eps": 0.5}, {"count": 39}, {"power": 2}, {"gain": 2}], ids=str
)
def test_a_backward_of_the_programs_own(edit):
    function = after_matmul(lambda x, w: Edited.apply(x, w, edit))
    compiled = check(function, *inputs(), declined="not the plain one" if edit else None)
    assert made(compiled) == (not edit), compiled.reasons


def test_an_input_of_the_graph():
    x, w = trained(9, 40, dtype=torch.bfloat16), trained(40, dtype=torch.bfloat16)
    assert made(check(llama, x, w, fused={"rms_norm": 1})) == 1


def returning_its_input(x, first, w):
    hidden = x @ first + 1
    return hidden, llama(hidden, w)


def test_the_caller_may_overwrite_an_output_that_eager_does_not_save():
    assert not made(check(returning_its_input, *inputs(torch.bfloat16), declined="overwritten"))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", [name for name in FUSED_SPELLINGS if name != "power"])
def test_inductors_backward_gets_the_factor_from_the_forward(name, dynamic):
    def model(x, first, w):
        hidden = RMS_NORMS[name](x @ first, w)
        return RMS_NORMS[name](hidden.tanh() + x @ first, 2 * w)

    options = {"ntops.disable": ["rms_norm_backward"]}
    compiled = check(model, *inputs(torch.bfloat16), options=options, dynamic=dynamic)
    assert sum(call.keep_rstd for call in compiled.norms) == 2
    assert compiled.report.fusions["residual_norm"] == 1 and not compiled.calls["aten.mean"]


def test_runs_give_the_same_bits():
    operands, backend = inputs(rows=(3000,)), Compiled()
    compiled = torch.compile(after_matmul(llama), backend=backend)
    first, second = (torch.autograd.grad(compiled(*operands).sum(), operands[2]) for _ in "ab")
    assert made(backend) == 1 and torch.equal(*first, *second)
