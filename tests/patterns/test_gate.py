import pytest
import torch
import torch.nn.functional as F
from compiled import check
from numerics import randn
from spellings import GELU_GATES, SILU_GATES

ONE = {"silu_mul": 1}
SPELLINGS = {
    **{f"silu-{name}": (gate, "silu_mul") for name, gate in SILU_GATES.items()},
    **{f"gelu-{name}": (gate, "gelu_mul") for name, gate in GELU_GATES.items()},
}


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(spelling, dtype, dynamic):
    gate, pattern = SPELLINGS[spelling]
    inputs = (randn(3, 5, 24, dtype=dtype, scale=2) for _ in range(2))
    gone = ("aten.mul", "aten.exp", "aten.sigmoid", "aten.erf", "aten.tanh")
    check(gate, *inputs, fused={pattern: 1}, gone=gone, dynamic=dynamic)


@pytest.mark.parametrize("split", [lambda x: x.chunk(2, -1), lambda x: (x[:, 1::2], x[:, ::2])])
def test_halves_of_a_packed_projection_are_read_in_place(split):
    check(lambda x: SILU_GATES["silu"](*split(x)), randn(5, 48), fused=ONE, gone=["aten.clone"])


def test_transposed_operands_keep_their_layout():
    check(SILU_GATES["silu"], randn(24, 5).T, randn(5, 24), fused=ONE)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda g, u: torch.sigmoid(g) * u, None),
        (lambda g, u: g * torch.sigmoid(u + 1) * u, None),
        (lambda g, u: g / (2 + torch.exp(-g)) * u, None),
        (lambda g, u: F.silu(g) + u, None),
        (lambda g, u: F.silu(g) / (u.abs() + 1), None),
        (lambda g, u: g * 0.5 * (1 + torch.erf(g)) * u, None),
        (lambda g, u: F.silu(g) * u[:1], "differ in shape"),
        (lambda g, u: ((s := F.silu(g)) * u, s), "used elsewhere"),
    ],
)
def test_look_alike(function, reason):
    check(function, randn(8, 8), randn(8, 8), fused={}, declined=reason)


def test_gradients():
    check(SILU_GATES["silu"], *(randn(5, 24).requires_grad_() for _ in range(2)), fused=ONE)
