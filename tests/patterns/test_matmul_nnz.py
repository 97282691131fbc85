import math

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, check
from numerics import DEVICE
from spellings import COUNTS, PRODUCTS
from tiny_models import tiny_model

ONE = {"matmul_nnz": 1}
GONE = ("aten.mm", "aten.addmm", "aten.sum", "aten.mean")


def integers(*shape, dtype=torch.float32):
    """Products of these are exact, so eager's counts are the right ones."""
    return torch.randint(-2, 3, shape).to(DEVICE, dtype)


def counted(product, count):
    return lambda a, b, bias: (y := PRODUCTS[product](a, b, bias), COUNTS[count](y))


def operands(dtype=torch.float32):
    return integers(65, 16, dtype=dtype), integers(16, 70, dtype=dtype), integers(70, dtype=dtype)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize(
    ("product", "count"),
    [*(("relu", count) for count in COUNTS), *((product, "not_equal") for product in PRODUCTS)],
)
def test_spelling(product, count, dtype, dynamic):
    check(counted(product, count), *operands(dtype), fused=ONE, gone=GONE, dynamic=dynamic)


def test_linear_of_three_dimensions():
    def layer(x, weight, bias):
        y = F.linear(x, weight, bias).relu().square()
        return y, (y > 0).sum((0, 1))

    check(layer, integers(3, 9, 16), integers(70, 16), integers(70), fused=ONE, gone=GONE)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, weight: torch.einsum("btk,nk->btn", x, weight),
        lambda x, weight: x @ weight.T.expand(3, -1, -1),
    ],
    ids=["einsum", "expanded"],
)
def test_a_batched_product_with_one_weight(product, trained):
    def layer(x, weight, bias):
        y = (product(x, weight) + bias).relu()
        return y, (y > 0).sum((0, 1)), (y > 0).sum(-1)

    inputs = (tensor.requires_grad_(trained) for tensor in layer_inputs()[:3])
    backend = check(layer, *inputs, fused=ONE, dynamic=trained)
    assert backend.report.fusions == {"further_count": 1}, backend.reasons


STATISTICS = {
    "threshold": lambda y, mask, limit: (y > 2.999).sum((0, 1)),
    "magnitude": lambda y, mask, limit: (y.abs() >= 3).float().mean((0, 1)),
    "by_feature": lambda y, mask, limit: (limit < y).sum((0, 1)),
    "tensor_threshold": lambda y, mask, limit: (y <= limit[0]).sum((0, 1)),
    "zeros": lambda y, mask, limit: (y == 0).float().mean(),
    "padded": lambda y, mask, limit: ((y != 0) & mask.bool()[..., None]).sum((0, 1)),
    "weighted": lambda y, mask, limit: ((y > 0).float() * mask.float().unsqueeze(-1)).sum((0, 1)),
    "by_position": lambda y, mask, limit: ((y > 0) * mask[0, :, None]).sum((0, 1)),
    "alive": lambda y, mask, limit: (y > 12).flatten(0, 1).any(0),
    "dead": lambda y, mask, limit: (y < 12).all((0, 1)),
    "truth": lambda y, mask, limit: y.any(-1),
    "all_unpadded": lambda y, mask, limit: ((y > -9) & (mask[..., None] > -5)).all((0, 1)),
    "by_token": lambda y, mask, limit: (y > 0).sum(-1),
    "by_sequence": lambda y, mask, limit: (~(y > 0)).float().mean((1, 2), keepdim=True),
    "total": lambda y, mask, limit: y.flatten().count_nonzero(),
    "selected": lambda y, mask, limit: torch.where(y > 0, 0, 1).sum((0, 1)),
    "subtracted": lambda y, mask, limit: (1 - (y > 0).float()).mean((0, 1)),
    "filled": lambda y, mask, limit: (y > 0).masked_fill(mask[..., None] == 0, 0).sum((0, 1)),
    "kept": lambda y, mask, limit: torch.where(mask[..., None] > 0, (y > 0).long(), 0).sum(-1),
    "two_sums": lambda y, mask, limit: (y > 0).sum(1).sum(0),
    "two_means": lambda y, mask, limit: (y > 0).float().mean(0, keepdim=True).mean(1),
    "three_sums": lambda y, mask, limit: (y > 0).sum(0).sum(0, keepdim=True).sum(),
    "columns_last": lambda y, mask, limit: (y > 0).sum(0).sum(-1),
    "any_twice": lambda y, mask, limit: (y > 12).any(0).any(0),
    "all_twice": lambda y, mask, limit: (y < 12).all(1).all(0),
}


def layer_inputs(dtype=torch.float32):
    floats = (
        integers(3, 9, 16, dtype=dtype),
        integers(70, 16, dtype=dtype),
        integers(70, dtype=dtype),
    )
    return *floats, integers(3, 9).long()


@pytest.mark.parametrize("name", STATISTICS)
def test_statistic(name):
    def layer(x, weight, limit, mask):
        return (y := F.linear(x, weight)), STATISTICS[name](y, mask, limit)

    dynamic = list(STATISTICS).index(name) % 2 == 1
    backend = check(layer, *layer_inputs(), fused=ONE, gone=["aten.mm"], dynamic=dynamic)
    flags = (n.meta.get("val") for graph in backend.graphs for n in graph)
    assert not [
        f
        for f in flags
        if getattr(f, "dtype", None) == torch.bool and f.ndim == 3 and f.shape[2] != 1
    ]


def test_a_number_is_compared_in_the_type_of_the_product():
    check(lambda a, b, _: (a @ b > 2.999).sum(0), *operands(torch.bfloat16), fused=ONE)


def test_several_statistics_of_a_gated_layer_in_training():
    def layer(x, weight, limit, mask):
        y = F.linear(x, weight).relu().square() * F.linear(x, weight.flip(0))
        names = ("padded", "by_token", "total", "dead", "zeros", "by_feature")
        return y, [STATISTICS[name](y.detach(), mask, limit) for name in names]

    x, weight, *others = layer_inputs()
    trained = x.requires_grad_(), weight.requires_grad_()
    backend = check(layer, *trained, *others, fused=ONE, inductor=True)
    assert backend.report.fusions == {"further_count": 5}, backend.reasons


def test_a_hook_adds_into_a_buffer():
    model, backend = tiny_model("arcee", num_hidden_layers=1).to(DEVICE), Compiled()
    activation = model.model.layers[0].mlp.act_fn
    activation.register_buffer("fired", torch.zeros(model.config.intermediate_size, device=DEVICE))

    def count(module, inputs, output):
        module.fired += (output > 0).sum((0, 1))

    activation.register_forward_hook(count)
    tokens = torch.arange(40, device=DEVICE).view(2, 20)
    with torch.no_grad():
        model(tokens, use_cache=False)
        once = activation.fired.clone()
        torch.compile(model, backend=backend, fullgraph=True)(tokens, use_cache=False)
    assert backend.report.fused["matmul_nnz"] == 1 and torch.equal(activation.fired, 2 * once)


def test_only_the_counts_are_used():
    check(lambda a, b, _: (a @ b).count_nonzero(0), *operands(), fused=ONE, gone=GONE)


def test_result_used_before_it_is_counted():
    def layer(a, b, bias):
        y = (a @ b + bias).relu()
        return y.sin(), y.count_nonzero(0)

    check(layer, *operands(), fused=ONE, inductor=True)


def test_rows_past_the_end_are_not_counted():
    a, b, bias = operands()
    check(counted("relu", "not_equal"), a * 0, b, bias.abs() + 1, fused=ONE)


@pytest.mark.parametrize("mode", [None, "max-autotune-no-cudagraphs"])
def test_first_call_counts_once(mode):
    compiled = torch.compile(lambda a, b: (a @ b).count_nonzero(0), backend="ntops", mode=mode)
    counts = compiled(torch.ones(130, 16, device=DEVICE), torch.ones(16, 70, device=DEVICE))
    assert counts.tolist() == [130] * 70


@pytest.mark.parametrize(
    ("count", "expected"),
    [("not_equal", [0, 2, 2]), ("positive", [0, 0, 2]), ("magnitude", [0, 0, 2])],
)
def test_counts_follow_the_rounded_values(count, expected):
    a = torch.ones(2, 16, device=DEVICE, dtype=torch.float16)
    b = torch.tensor([[1e-4, math.nan, 1.0]], device=DEVICE, dtype=torch.float16)
    b = F.pad(b, (0, 0, 0, 15))
    backend = Compiled()
    _, counts = torch.compile(counted("times_itself", count), backend=backend)(a, b, None)
    assert (counts.tolist(), backend.report.fused) == (expected, ONE)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda a, b, bias: (a @ b).view(5, 13, 70).count_nonzero(1), "some rows apart"),
        (lambda a, b, bias: (a @ b > a[:, :1]).sum(0), "one for each column"),
        (lambda a, b, bias: ((a @ b > 0) * a[:, :1]).sum(0), "weighted in"),
        (lambda a, b, bias: ((y := a @ b) > y[0]).sum(0), "computed from the matmul"),
        (lambda a, b, bias: ((y := a @ b).relu() * y).count_nonzero(0), "before its activation"),
        (lambda a, b, bias: (a @ b).floor().count_nonzero(0), "more than a bias"),
        (lambda a, b, bias: ((a @ b > 0) & (bias > 0)).sum(1), "more than one comparison"),
        (lambda a, b, bias: (((y := a @ b) > 0) & (y < 3)).sum(0), "more than one comparison"),
        (lambda a, b, bias: torch.where(a @ b > 0, 2, 0).sum(0), "more than one comparison"),
        (lambda a, b, bias: (2 - (a @ b > 0).int()).sum(0), "more than one comparison"),
        (lambda a, b, bias: ((a @ b).view(5, 13, 70) > 0).any(0).sum(0), "some rows apart"),
        (lambda a, b, bias: (~((a @ b).view(5, 13, 70) > 9).any(0)).any(0), "some rows apart"),
        (lambda a, b, bias: ((a @ b).view(5, 13, 70) > 0).sum(0, dtype=bool).sum(0), "rows apart"),
        (lambda a, b, bias: (a @ b)[1:].count_nonzero(0), "more than a bias"),
        (lambda a, b, bias: ((a @ b > 0) * a[:, :1].long()).any(0), "more than one comparison"),
        (lambda a, b, bias: (a @ b).T.count_nonzero(0), "more than a bias"),
        (lambda a, b, bias: (a @ b).view(70, 65).count_nonzero(0), "another shape"),
        (lambda a, b, bias: (a @ b).clamp(min=1).count_nonzero(0), "more than a bias"),
        (lambda a, b, bias: (a @ b + a[:, :1]).count_nonzero(0), "one row"),
        (lambda a, b, bias: torch.addmm(bias, a, b, alpha=2).count_nonzero(0), "scaled"),
        (lambda a, b, bias: ((p := a @ b).relu().count_nonzero(0), p), "before its activation"),
    ],
)
def test_look_alike(function, reason):
    check(function, *operands(), fused={}, declined=reason)


def test_a_sum_of_values_is_no_near_miss():
    backend = check(lambda a, b, _: ((y := a @ b) * (y > 0)).sum(0), *operands(), fused={})
    assert "matmul_nnz" not in {declined.pattern for declined in backend.report.declined}


@pytest.mark.parametrize("product", ["linear", "relu", "squared"])
def test_training_is_fused_and_differentiable(product):
    inputs = (tensor.requires_grad_() for tensor in operands())
    check(counted(product, "positive"), *inputs, fused=ONE, inductor=product == "squared")


def test_training_under_autocast():
    inputs = (tensor.requires_grad_() for tensor in operands())
    with torch.autocast(DEVICE, torch.bfloat16):
        check(counted("squared", "positive"), *inputs, fused=ONE)


@pytest.mark.parametrize("first", [torch.positive, torch.neg], ids=["returned", "used"])
@pytest.mark.parametrize("trained", [False, True])
def test_the_same_count_again_gives_another_tensor(first, trained):
    def function(a, b):
        y = a @ b
        return y, first((y != 0).sum(0)), y.count_nonzero(0), y.bool().count_nonzero(0)

    a, b = (torch.randint(-1, 2, (16, 16), device=DEVICE).float() for _ in "ab")
    backend = check(function, a.requires_grad_(trained), b, fused=ONE, inductor=True)
    assert backend.report.fusions["further_count"] == 2
