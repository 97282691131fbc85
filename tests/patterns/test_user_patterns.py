"""Users' own formulas and kernels."""

import functools

import ninetoothed
import pytest
import torch
from compiled import check
from numerics import randn
from work import python_calls

import ntcompile
from ntcompile.ops.user_kernel import PATTERNS

ONE = {"mine": 1}


def formula(x, y):
    return torch.tanh(x * 0.5 + y) * x / x.shape[-1] - x.mean(-1, keepdim=True)


def options(kernel=formula, formula=formula, dtype=torch.float32, **others):
    examples = [torch.ones(4, 8, dtype=dtype)] * 2
    pattern = ntcompile.Pattern("mine", formula, kernel, examples)
    return {"ntops.patterns": [pattern]} | {f"ntops.{k}": v for k, v in others.items()}


def commuted(x, y):
    return x * torch.tanh(y + 0.5 * x) / x.shape[-1] - x.mean(1, keepdim=True)


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "dynamic"),
    [
        (formula, (4, 8), torch.float32, False),
        (commuted, (3, 50), torch.float32, True),
        (commuted, (1, 7), torch.bfloat16, False),
        (lambda x, y: formula(x.T.sin(), x.T), (5, 6), torch.float32, False),
    ],
)
def test_other_sizes_orders_and_layouts(function, shape, dtype, dynamic):
    def kernel(x, y):
        calls.append(x.is_contiguous() and y.is_contiguous())
        return formula(x, y)

    calls, inputs = [], [randn(*shape, dtype=dtype) for _ in range(2)]
    check(function, *inputs, fused=ONE, options=options(kernel, dtype=dtype), dynamic=dynamic)
    assert calls == [True]


def with_another(factor=0.5, divisor=None, dim=-1):
    return lambda x, y: (
        torch.tanh(x * factor + y) * x / (divisor or x.shape[-1]) - x.mean(dim, True)
    )


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (with_another(factor=0.51), [(4, 8)] * 2, "constants"),
        (with_another(divisor=8), [(4, 6)] * 2, "constants"),
        (with_another(dim=0), [(8, 8)] * 2, "constants"),
        (lambda x, y: torch.tanh(x * 0.5 + y) * y / 8 - x.mean(-1, True), [(4, 8)] * 2, ""),
        (lambda x, y: x.mean(-1, True) - torch.tanh(x * 0.5 + y) * x / 8, [(4, 8)] * 2, ""),
        (formula, [(2, 4, 8)] * 2, "in dtype or in rank"),
        (formula, [(4, 8), (1, 8)], "broadcast"),
        (
            lambda x, y: ((t := torch.tanh(x * 0.5 + y)) * x / 8 - x.mean(-1, True), t),
            [(4, 8)] * 2,
            "used elsewhere",
        ),
    ],
    ids=["factor", "size", "dim", "operand", "order", "rank", "broadcast", "shared"],
)
def test_look_alikes(function, shapes, reason):
    inputs = [randn(*shape) for shape in shapes]
    check(function, *inputs, fused={}, declined=reason, options=options(lambda x, y: x))


def only(formula):
    return {"ntops.patterns": [ntcompile.Pattern("mine", formula, formula, [randn(4, 8)])]}


@pytest.mark.parametrize(
    ("family", "own", "other"),
    [
        (lambda x, n: x + x.new_full((n,), 0.5).sum(), 2, 7),
        (lambda x, n: x * torch.tensor(2.0, device=x.device).expand(n).prod(), 2, 3),
        (lambda x, tiny: (x.double() * 0 + tiny).log().to(x.dtype), 1e-80, 1e-60),
        (lambda x, near: (x.double() * near - x.double()).to(x.dtype), 1 + 1e-9, 1 + 2e-9),
        (lambda x, zero: x.copysign(x.new_full((), zero)), 0.0, -0.0),
    ],
    ids=["length", "expanded", "below_float32", "between_float32s", "sign_of_zero"],
)
def test_a_constant_is_compared_in_full(family, own, other):
    given = only(lambda x: family(x, own))
    check(lambda x: family(x, own), randn(3, 5), fused=ONE, options=given)
    check(lambda x: family(x, other), randn(3, 5), fused={}, declined="constants", options=given)


@pytest.mark.parametrize(
    "step",
    [lambda x: (x * x).sin(), lambda x: (x * 2).sin() + (x * 3).sin()],
    ids=["same", "alike"],
)
def test_commutative_steps_do_not_multiply_the_work_of_a_near_miss(step):
    def work(depth):
        def chain(x, last):
            return functools.reduce(lambda x, _: step(x), range(depth), x).exp() - last

        calls, report = python_calls(
            lambda x: chain(x, 2), randn(3, 5), **only(lambda x: chain(x, 1))
        )
        assert "constants" in report.declined[0].reason
        return calls

    assert work(12) < 4 * work(4)


def test_gradients_are_the_formulas():
    inputs = [randn(3, 5).requires_grad_() for _ in range(2)]
    check(lambda x, y: commuted(x, y).sin(), *inputs, fused=ONE, options=options(), inductor=True)


def test_disable_and_verify():
    inputs = randn(3, 5), randn(3, 5)
    check(formula, *inputs, fused={}, declined="ntops.disable", options=options(disable=["mine"]))
    check(formula, *inputs, fused=ONE, options=options(verify=True))
    with pytest.raises(ntcompile.VerificationError, match="mine"):
        check(formula, *inputs, options=options(torch.add, verify=True))


def test_a_cached_graph_is_never_stale():
    x, y = randn(3, 5), randn(3, 5)
    for kernel, taken, expected in [
        (torch.add, formula, x + y),
        (torch.sub, formula, x - y),
        (torch.sub, with_another(factor=2.0), formula(x, y)),
    ]:
        PATTERNS.clear()  # As in a new process.
        torch._dynamo.reset()
        compiled = torch.compile(formula, backend="ntops", options=options(kernel, taken))
        torch.testing.assert_close(compiled(x, y), expected)


def _tiles(*tensors):
    return tuple(tensor.tile((1, 16)) for tensor in tensors)


def _application(x, y, output):
    output = x * y + 2  # noqa: F841


def test_a_stock_ninetoothed_kernel():
    @functools.cache
    def made():
        tensors = [ninetoothed.Tensor(2) for _ in range(3)]
        return ninetoothed.make(_tiles, _application, tensors, num_warps=4, num_stages=1)

    def kernel(x, y):
        made()(x, y, output := torch.empty_like(x))
        return output

    inputs = [randn(3, 37, dtype=torch.bfloat16) for _ in range(2)]
    given = options(kernel, lambda x, y: x * y + 2, torch.bfloat16)
    check(lambda x, y: 2 + y * x, *inputs, fused=ONE, options=given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: options(formula=lambda x, y: (x + y, x - y)), "must return one tensor"),
        (lambda: options(formula=lambda x, y: x.sin()), "each of its inputs"),
        (lambda: options(formula=lambda x, y: x + y + torch.rand_like(x)), "no random numbers"),
        (lambda: options(formula=lambda x, y: x @ y), "cannot be traced on its examples"),
        (lambda: options(lambda x, y: x[:1]), "where its formula gives"),
        (
            lambda: {"ntops.patterns": [ntcompile.Pattern("rope", formula, formula, [randn(2)])]},
            "built-in",
        ),
        (lambda: ntcompile.Pattern("mine", formula, formula, [2.0]), "no list of tensors"),
    ],
)
def test_bad_patterns(given, message):
    with pytest.raises(Exception, match=message):
        check(formula, randn(3, 5), randn(3, 5), options=given())
