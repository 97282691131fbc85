import functools
import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, assert_same_function, check, wide
from numerics import DEVICE, randn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

FUSED = {"linear_cross_entropy": 1}
CLASSES = 301


def operands(dtype=torch.float32, trained="xwb", length=23, classes=CLASSES):
    labels = torch.randint(classes, (2, length), device=DEVICE)
    labels[0, :3] = -100
    x, w, b = randn(2, length, 24), randn(classes, 24, scale=0.3), randn(classes)
    floats = (t.to(dtype).requires_grad_(name in trained) for name, t in zip("xwb", (x, w, b)))
    return *floats, labels


def flat_loss(logits, labels, **options):
    return F.cross_entropy(wide(logits).flatten(0, -2), labels.flatten(), **options)


def plain(x, w, b, labels):
    return flat_loss(F.linear(x, w, b), labels)


def shifted(x, w, b, labels):
    logits = (x @ w.T + b)[..., :-1, :].contiguous()
    loss = torch.nn.CrossEntropyLoss()
    return loss(logits.view(-1, logits.size(-1)), labels[..., 1:].contiguous().view(-1))


def capped(x, w, b, labels):
    return flat_loss(2.0 * torch.tanh(wide(F.linear(x, w, b)) / 2.0), labels, label_smoothing=0.1)


def scaled_in_place(x, w, b, labels):
    logits = F.linear(x, w, b)
    logits *= -0.5
    loss = flat_loss(logits, labels, reduction="sum")
    loss /= 7
    return loss


def classes_second(x, w, b, labels):
    return F.cross_entropy(wide(F.linear(x, w, b)).transpose(1, 2), labels, reduction="none")


def last_token(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w, b)[:, -1], labels[:, -1], ignore_index=5)


def by_nll_loss(x, w, b, labels):
    scores = F.log_softmax(F.linear(x, w, b), dim=-1, dtype=wide(x).dtype)
    return torch.nn.NLLLoss()(scores.permute(0, 2, 1).contiguous(), labels)


def log_probabilities(x, w, b, labels):
    scores = (F.linear(x, w, b)[:, :-1] / 0.7).log_softmax(-1)
    picked = torch.gather(scores, dim=2, index=labels[:, 1:, None].clamp(min=0)).squeeze(2)
    return (picked * (labels[:, 1:] >= 0)).sum(-1)


def gathered(x, w, b, labels):
    return F.linear(x, w, b).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])


def indexed(x, w, b, labels):
    scores = F.linear(x, w, b).flatten(0, 1).log_softmax(-1)
    # A label of -100 counts from the end here.
    return -scores[torch.arange(labels.numel(), device=DEVICE), labels.flatten()].mean()


def indexed_in_three_dimensions(x, w, b, labels):
    batches = torch.arange(2, device=DEVICE)[:, None]
    return F.linear(x, w, b).log_softmax(-1).mT[batches, labels[0].int(), range(22, -1, -1)]


def taken(x, w, b, labels):
    return F.linear(x, w, b).log_softmax(-1).take_along_dim(labels[..., None], dim=2)


def bias_as_a_matrix(x, w, b, labels):
    return flat_loss(x @ w.T + b[None], labels)


def tokens_first(x, w, b, labels):
    logits = F.linear(x, w, b).swapaxes(0, 1).narrow(0, 1, 20)
    return F.cross_entropy(input=logits.reshape(-1, CLASSES), target=labels.T[1:21].flatten())


def classes_first(x, w, b, labels):
    scores = torch.addmm(b, x[0], w.T).T[None, :, 2:].unflatten(2, (3, 7)).log_softmax(1)
    return scores.gather(1, labels[1, 2:].view(1, 1, 3, 7))


def tied(x, w, b, labels):
    return plain(x + F.embedding(labels.clamp(min=0), w), w, b, labels)


def checkpointed(*arguments):
    return checkpoint(plain, *arguments, use_reentrant=False)


SPELLINGS = [
    plain,
    shifted,
    capped,
    scaled_in_place,
    classes_second,
    last_token,
    by_nll_loss,
    log_probabilities,
    indexed,
    indexed_in_three_dimensions,
    taken,
    bias_as_a_matrix,
    tokens_first,
    classes_first,
    tied,
    checkpointed,
]


@pytest.mark.parametrize("function", SPELLINGS)
def test_spellings(function):
    backend = check(function, *operands(), fused=FUSED, gone=["aten.mm", "aten.addmm"])
    tensors = (node.meta.get("val") for graph in backend.graphs for node in graph)
    assert all(t.numel() <= CLASSES * 24 for t in tensors if isinstance(t, torch.Tensor))


@pytest.mark.parametrize(
    ("dtype", "reduction", "trained", "calls"),
    [
        (torch.bfloat16, "mean", "xwb", 1),
        (torch.bfloat16, "none", "x", 1),
        (torch.bfloat16, "none", "xwb", 2),
        (torch.float16, "sum", "xwb", 1),
        (torch.float16, "none", "xw", 2),
        (torch.float32, "sum", "b", 1),
        (torch.float32, "mean", "", 1),
    ],
)
def test_the_logits_are_made_again_only_where_scaling_will_not_do(dtype, reduction, trained, calls):
    def loss(x, w, b, labels):
        return flat_loss(F.linear(x, w, b), labels, reduction=reduction)

    backend = check(loss, *operands(dtype, trained), fused=FUSED)
    assert backend.calls["ntcompile.linear_cross_entropy"] == calls


@pytest.mark.parametrize(("size", "loss_scale"), [(1, 2.0**15), (1e-3, 2.0**20), (3e3, 1.0)])
def test_float16_gradients_neither_underflow_nor_overflow(size, loss_scale):
    """Unscaled, the weight's gradient is a sum over the rows, where eager's is a mean."""

    def loss(x, w, b, labels):
        return plain(x, w, b, labels) * loss_scale

    x, w, b, labels = operands(torch.float16, length=100)
    with torch.no_grad():
        x.abs_().mul_(size), w.div_(max(size, 1)), labels.fill_(7 if size > 1 else 0)
    if size <= 1:
        labels.random_(CLASSES)
    backend = check(loss, x, w, b, labels, fused=FUSED)
    assert backend.calls["ntcompile.linear_cross_entropy"] == 1


def test_many_chunks_add_up_without_drift():
    check(plain, *operands(torch.bfloat16, length=500, classes=40), fused=FUSED)


@pytest.mark.skipif(DEVICE == "cuda", reason="cuBLAS is deterministic only if it is set up so")
def test_no_uninitialised_memory_reaches_a_gradient():
    torch.use_deterministic_algorithms(True)  # It fills each new tensor with NaN.
    try:
        check(plain, *operands(torch.bfloat16), fused=FUSED)
    finally:
        torch.use_deterministic_algorithms(False)


def test_under_autocast_through_inductor():
    def loss(x, w, b, labels):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=x.dtype != torch.float64):
            return F.cross_entropy(F.linear(x, w, b).flatten(0, 1), labels.flatten())

    check(loss, *operands(), fused=FUSED, inductor=True)


@pytest.mark.parametrize("function", [shifted, by_nll_loss, gathered, indexed])
def test_one_graph_serves_every_length(function):
    backend = Compiled()
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for length in (23, 5, 40):
        assert_same_function(compiled, function, *operands(length=length))
    assert (backend.compiles, backend.report.fused) == (1, FUSED), backend.reasons


def test_with_every_label_ignored_the_mean_is_nan_and_the_gradients_zero():
    x, w, b, labels = operands()
    check(plain, x, w, b, labels.fill_(-100), fused=FUSED)


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize(
    ("lay_out", "fused"),
    [(lambda t: t.T.contiguous().T, FUSED), (lambda t: t.repeat(1, 2)[:, :24], {})],
    ids=["transposed", "with_gaps"],
)
def test_gradients_have_eagers_strides(lay_out, fused, reduction):
    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w), labels, reduction=reduction)

    x, w, _, labels = operands(trained="")
    trained, backend = [lay_out(t).requires_grad_() for t in (x[0], w)], Compiled()
    ours, eager = (
        torch.autograd.grad(function(*trained, labels[0]).sum(), trained)
        for function in (torch.compile(loss, backend=backend), loss)
    )
    torch.testing.assert_close(ours, eager, check_stride=True)
    assert backend.report.fused == fused, backend.reasons


def test_rows_in_another_order_leave_the_gradients_strides():
    x, w, b, labels = operands()
    backend = Compiled()
    ours, eager = (
        torch.autograd.grad(function(x, w, b, labels), (x, w))
        for function in (torch.compile(tokens_first, backend=backend), tokens_first)
    )
    torch.testing.assert_close(ours, eager, check_stride=True)
    assert backend.report.fused == FUSED, backend.reasons


def test_a_class_that_the_bias_rules_out():
    x, w, b, labels = operands()
    b.detach()[:260] = -math.inf
    check(plain, x, w, b, 260 + labels % (CLASSES - 260), fused=FUSED)


def test_an_operand_that_changes_before_the_loss():
    def loss(x, w, b, labels):
        logits = F.linear(x, w, b)
        x.zero_()
        w.mul_(2)
        return flat_loss(logits, labels)

    check(loss, *operands(trained=""), fused=FUSED, inductor=True)


@pytest.mark.parametrize("by_the_graph", [False, True])
@pytest.mark.parametrize(
    ("dtype", "trained", "written"),
    [(torch.float32, "b", "xwb"), (torch.float32, "w", "wb"), (torch.float16, "x", "xb")],
)
def test_an_operand_that_eager_does_not_save_may_change(dtype, trained, written, by_the_graph):
    @torch.no_grad()
    def overwrite(*floats):
        for name in written:
            floats["xwb".index(name)].fill_(1)

    def loss(x, w, b, labels):
        losses = flat_loss(x @ w.T + b, labels, reduction="none")
        if by_the_graph:
            overwrite(x, w, b)
        return losses

    def step(function):
        def run(*inputs):
            inputs = [tensor.clone() for tensor in inputs]
            losses = function(*inputs)
            overwrite(*inputs)
            return losses

        return run

    backend = Compiled()
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    assert_same_function(step(compiled), step(loss), *operands(dtype, trained))
    assert backend.report.fused == FUSED


@pytest.mark.parametrize(("saved", "passes"), [("addmm", 1), ("mm", 1), ("tanh", 2)])
def test_a_policy_that_saves_the_matmul_saves_the_loss(saved, passes):
    def loss(x, w, b, labels):
        bias = None if saved == "mm" else b
        return checkpoint(plain, x, w, bias, labels, use_reentrant=False, context_fn=contexts)

    policy = [getattr(torch.ops.aten, saved).default]
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    backend = check(loss, *operands(trained="xw"), fused=FUSED)
    assert backend.calls["ntcompile.linear_cross_entropy"] == passes


def test_a_factor_that_eager_saves_is_not_copied():
    x, w, _, labels = operands()
    backend = check(lambda x, w: flat_loss(x @ w.T, labels, reduction="none"), x, w, fused=FUSED)
    assert not backend.calls["aten.maximum"]


def test_a_row_that_is_sliced_off_has_no_effect():
    x, w, b, labels = operands()
    expected = torch.autograd.grad(shifted(x, w, b, labels), (x, w, b))
    x.detach()[:, -1] = math.nan
    loss = torch.compile(shifted, backend=Compiled())(x, w, b, labels)
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w, b)), expected)


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the GPU's context")
def test_a_label_out_of_bounds_is_an_error():
    x, w, b, labels = operands()
    labels[1, 1] = CLASSES
    with pytest.raises(RuntimeError, match="label of cross_entropy is out of bounds"):
        torch.compile(plain, backend=Compiled())(x, w, b, labels)


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the GPU's context")
@pytest.mark.parametrize("label", [-100, -1])
def test_a_gather_ignores_no_label(label):
    def picked(x, w, labels):
        return (x @ w.T).log_softmax(-1).gather(-1, labels[..., None])

    x, w, _, labels = operands()
    with pytest.raises(RuntimeError, match="label of cross_entropy is out of bounds"):
        torch.compile(picked, backend=Compiled())(x, w, labels.fill_(label))


def returned(x, w, b, labels):
    logits = F.linear(x, w, b)
    return flat_loss(logits, labels), logits


def edited(x, w, b, labels):
    logits = F.linear(x, w, b)
    rows = logits.view(-1, CLASSES)
    logits[..., 0] = 0
    return F.cross_entropy(rows, labels.flatten())


def over_positions(x, w, b, labels):
    scores = F.linear(x, w[:23], b[:23]).transpose(0, 1)
    return F.cross_entropy(scores, labels.clamp(0, 1)[0].expand(23, 23))


def partly_frozen(x, w, b, labels):
    with torch.no_grad():
        product = x @ w.T
    return flat_loss(product + b, labels) + x.sum() + w.sum()


def scaled_without_gradients(x, w, b, labels):
    logits = F.linear(x, w, b)
    with torch.no_grad():
        logits *= 2
    return flat_loss(logits, labels)


def with_an_adapter(x, w, b, labels):
    return flat_loss(F.linear(x, w) + F.linear(x[..., :4], w[:, :4], b), labels)


def by_logsumexp(x, w, b, labels):
    logits = F.linear(x, w, b)
    return logits.logsumexp(-1, keepdim=True) - logits.gather(-1, labels[..., None] % 9)


def by_one_hot(x, w, b, labels):
    return (F.linear(x, w, b).log_softmax(-1) * F.one_hot(labels % 9, CLASSES)).sum(-1)


LOOK_ALIKES = {
    with_an_adapter: "what is added to its matmul is not one row",
    by_logsumexp: "spelled with `logsumexp`",
    by_one_hot: "labels are not picked",
    lambda x, w, b, t: (x @ w.T + b).softmax(2).gather(2, t[..., None] % 9).log(): "`softmax`",
    lambda x, w, b, t: F.linear(x, w, b).log_softmax(2)[..., t[0]]: "does not pick one class",
    scaled_without_gradients: "gradients are off",
    returned: "the logits are also returned",
    edited: "the logits are also returned or used elsewhere",
    over_positions: "not the matmul's columns",
    partly_frozen: "gradients are off for a part",
    lambda x, w, b, t: flat_loss(F.linear(x, w, b), t, label_smoothing=-0.5): "no share",
    lambda x, w, b, t: flat_loss(F.linear(x, w) * b, t): "scaled by a tensor",
    lambda x, w, b, t: flat_loss(F.linear(x, w) * 2 + b, t): "more than scaled",
    lambda x, w, b, t: flat_loss(F.linear(x, w, b), t, weight=b.detach().abs()): "have weights",
    lambda x, w, b, t: flat_loss(F.linear(x, w, b)[..., 1:], t % 9): "more than their rows",
    lambda x, w, b, t: flat_loss(F.linear(x, w, b).double(), t).to(x.dtype): "converted",
    lambda x, w, b, t: flat_loss(F.linear(x, w, b).clamp(max=1), t): "by `clamp`",
    lambda x, w, b, t: flat_loss(F.linear(x, w, b).chunk(2)[0], t[0]): "by `chunk`",
    lambda x, w, b, t: flat_loss(torch.einsum("btk,nk->btn", x, w) + b, t): "an einsum",
    lambda x, w, b, t: F.nll_loss(F.linear(x, w, b).mT, t): "no log-softmax",
    lambda x, w, b, t: F.nll_loss(F.linear(x, w, b).log_softmax(1).mT, t): "matmul's columns",
    lambda x, w, b, t: F.nll_loss(F.linear(x, w, b).log_softmax(2).mT * 2, t): "followed by `mul`",
    lambda x, w, b, t: F.linear(x, w, b).log_softmax(2).gather(2, t[None] % 9): "one class of each",
    lambda x, w, b, t: F.linear(x, w, b).log_softmax(2).gather(1, t[..., None] % 9): "its classes",
}


@pytest.mark.parametrize(
    ("function", "reason"), LOOK_ALIKES.items(), ids=list(LOOK_ALIKES.values())
)
def test_look_alikes(function, reason):
    check(function, *operands(), fused={}, declined=reason)


def test_log_probabilities_that_are_only_ranked_are_no_near_miss():
    x, w, _, _ = operands(trained="")
    backend = check(lambda x, w: (x @ w.T).log_softmax(-1)[:, -1].argmax(-1), x, w)
    assert not backend.report.declined
