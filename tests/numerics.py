"""Inputs, and the error promise as an assertion."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def in_float64(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def assert_within_promise(actual, eager, exact):
    """At most twice eager's error against float64, plus one rounding of the output."""
    assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype)
    if actual.itemsize == 1:  # No rounding is allowed in 8 bits.
        actual, eager = actual.view(torch.uint8), eager.view(torch.uint8)
    if not actual.is_floating_point():
        assert torch.equal(actual, eager)
        return
    actual, eager, exact = actual.detach(), eager.detach(), exact.detach()
    finite = eager.isfinite()
    torch.testing.assert_close(actual[~finite], eager[~finite], equal_nan=True)
    if finite.any():
        rounding = torch.finfo(actual.dtype).eps * exact[finite].abs().max()
        error, eager_error = ((result - exact)[finite].abs().max() for result in (actual, eager))
        assert error <= 2 * eager_error + rounding, f"error {error:.3g}, eager's {eager_error:.3g}"
