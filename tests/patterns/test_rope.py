import pytest
import torch
from compiled import Compiled, assert_same_function, check
from numerics import DEVICE, randn
from spellings import ROPES, rotate_half

ONE = {"rope": 1}
rope = ROPES["halves"]


def tables(dtype=torch.float32):
    """One for each batch row, with unequal halves."""
    return [randn(2, 1, 5, 16, dtype=dtype) for _ in range(2)]


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("spelling", ROPES)
def test_spelling(spelling, dtype, dynamic):
    x = randn(2, 5, 3, 16, dtype=dtype).transpose(1, 2)
    gone = ("aten.neg", "aten.mul", "aten.add")
    check(ROPES[spelling], x, *tables(dtype), fused=ONE, gone=gone, dynamic=dynamic)


@pytest.mark.parametrize("spelling", ["halves", "stepped"])
def test_query_and_key_of_a_packed_projection_share_a_launch(spelling):
    def both(packed, cos, sin):
        q, k, _ = (x.view(2, 5, -1, 16).transpose(1, 2) for x in packed.split([64, 32, 32], -1))
        return ROPES[spelling](q, cos, sin), ROPES[spelling](k, cos, sin)

    compiled = check(both, randn(2, 5, 128), *tables(), fused={"rope": 2})
    assert compiled.calls["ntcompile.rope"] == 1


def test_batch_rows_start_at_different_positions():
    def rotated(x, positions):
        angles = positions[:, None, :, None] * 0.1 ** torch.arange(8, device=DEVICE).repeat(2)
        return rope(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))

    positions = torch.arange(5, device=DEVICE) + torch.tensor([[0], [100]], device=DEVICE)
    check(rotated, randn(2, 3, 5, 16), positions, fused=ONE)


def test_input_that_is_scaled_by_one():
    check(lambda x, c, s: rope(x * 1.0, c, s), randn(2, 3, 5, 16), *tables(), fused=ONE)


def test_float32_tables_widen_the_result():
    check(rope, randn(2, 3, 5, 16, dtype=torch.bfloat16), *tables(), fused=ONE)


def joined(formula):
    return lambda x, c, s: torch.cat(formula(*x.chunk(2, -1), c[..., :8], s[..., :8]), -1)


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x, c, s: x * c - rotate_half(x) * s, 1),
        (lambda x, c, s: x * c + torch.cat([x[..., 8:], -x[..., :8]], -1) * s, 1),
        (lambda x, c, s: x * c - torch.cat([x[..., 8:], -x[..., :8]], -1) * s, 1),
        (lambda x, c, s: torch.addcmul(x * c, rotate_half(x), s, value=-1), 1),
        (lambda x, c, s: rotate_half(x) * s - x * c, 0),
        (joined(lambda a, b, c, s: [a * c + b * s, a * -s + b * c]), 1),
        (joined(lambda a, b, c, s: [a * c + b * s, a * s - b * c]), 0),
        (joined(lambda a, b, c, s: [b * c + a * s, a * c - b * s]), 0),
        (joined(lambda a, b, c, s: [a * c + b * s, a * s + b * c]), 0),
    ],
)
def test_a_rotation_may_turn_backwards_and_a_reflection_is_none(function, fused):
    check(function, randn(2, 3, 5, 16), *tables(), fused={"rope": fused})


@pytest.mark.parametrize(
    ("first", "second", "fused"),
    [
        (slice(0, 8), slice(8, 16), 1),
        (slice(0, 16, 2), slice(1, 16, 2), 1),
        (slice(8, 16), slice(0, 8), 0),
        (slice(0, 8), slice(4, 12), 0),
        (slice(0, 16, 2), slice(8, 16), 0),
    ],
)
def test_rotation_in_place_must_fill_the_tensor(first, second, fused):
    def rotate(x, cos, sin):
        a, b = x.chunk(2, -1)
        x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
        return x

    check(rotate, randn(2, 3, 5, 16), randn(5, 8), randn(5, 8), fused={"rope": fused})


def test_rotated_half_also_returned():
    check(lambda x, c, s: (x * c + (r := rotate_half(x)) * s, r), randn(2, 3, 5, 16), *tables())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, c, s: x * c + torch.cat([x[..., 8:], x[..., :8]], -1) * s,
        lambda x, y, c, s: x * c + torch.cat([-x[..., :8], x[..., 8:]], -1) * s,
        lambda x, y, c, s: x * c + torch.cat([-x[..., 4:], x[..., :4]], -1) * s,
        lambda x, y, c, s: x * c + torch.cat([-x[:, 2:], x[:, :2]], 1) * s,
        lambda x, y, c, s: y * c + rotate_half(x) * s,
        lambda x, y, c, s: torch.add(x * c, rotate_half(x) * s, alpha=2),
        lambda x, y, c, s: x * c + rotate_half(x) * s * 2,
        lambda x, y, c, s: torch.addcmul(x * c, rotate_half(x), s, value=2),
        lambda x, y, c, s: x * c + 2 * rotate_half(x) * s,
    ],
)
def test_look_alike(function):
    check(function, randn(2, 4, 5, 16), randn(2, 4, 5, 16), *tables(), fused={})


def test_gradients():
    inputs = (x.requires_grad_() for x in (randn(2, 3, 5, 16), *tables()))
    check(rope, *inputs, fused=ONE)


def _swapped_counted_twice(x, y, _):
    a, b = x.chunk(2, -1)
    return x * torch.cat([-b, a], -1) + y


def _product_counted_twice(x, y, z):
    a, b = x.chunk(2, -1)
    return torch.cat([a * a - b * b, b * a + y[:, :8] * z[:, :8]], -1)


@pytest.mark.parametrize("function", [_swapped_counted_twice, _product_counted_twice])
def test_one_product_is_not_both_terms(function):
    check(function, *(randn(4, 16) for _ in range(3)), fused={})


def test_a_width_that_is_a_sum_of_sizes_takes_one_graph():
    def joined(left, right, cos, sin):
        first, second = (x := torch.cat([left, right], -1)).chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    compiled = torch.compile(joined, backend=(backend := Compiled()), dynamic=True)
    for left, right in ((4, 6), (7, 9)):
        widths = left, right, left + right, left + right
        assert_same_function(compiled, joined, *(randn(3, width) for width in widths))
    assert (backend.compiles, backend.report.fused) == (1, {"rope": 1})
