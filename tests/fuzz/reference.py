"""What a program gives in eager and in float64, and how far from that a result may be."""

import collections
import contextlib
import functools
import math
import sys
from unittest import mock

import torch

from fuzz.program import names_in, results

_FLOAT64 = dict.fromkeys(("DTYPE", "WIDE", "HALF"), torch.float64)
# In roundings, how much the inputs are scaled for each further draw of eager's error.
_NUDGES = (-4, -3, -2, -1, 1, 2, 3, 4)
# What a float32 sum may lose in another order, relative to its terms. Those are of order 1 or more.
_FLOAT32_SUMS = 2 * torch.finfo(torch.float32).eps
_CAST = torch.Tensor.to


def numbers(tensor):
    """In float64, with a complex number as two."""
    tensor = tensor.detach()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def largest(tensor):
    finite = tensor[tensor.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


class _Casts:
    """A cast to the same dtype is no copy, so in float64 a write would reach other tensors."""

    def __init__(self):
        # By the place of the call, since PyTorch's own casts may differ with the dtype.
        self.copied = collections.defaultdict(collections.deque)

    def _of_the_caller(self):
        frame = sys._getframe(2)
        return self.copied[frame.f_code.co_filename, frame.f_lineno]

    def recording(self):
        def cast(tensor, *args):
            self._of_the_caller().append((result := _CAST(tensor, *args)) is not tensor)
            return result

        return mock.patch.object(torch.Tensor, "to", cast)

    def replaying(self):
        def cast(tensor, *args):
            copied = self._of_the_caller()  # A checkpoint may run more of its block again.
            return _CAST(tensor, *args, copy=copied.popleft() if len(copied) > 1 else any(copied))

        return mock.patch.object(torch.Tensor, "to", cast)


class Reference:
    """The promise is twice eager's error against float64, plus one rounding.

    A small tensor's error is one draw of few roundings, and is often zero by luck. So a result
    beyond the promise gets a second hearing, where eager's error is its worst in several runs
    on inputs that round differently.
    """

    def __init__(self, program, context=contextlib.nullcontext, **replacements):
        self.program, self._context, self._replacements = program, context, replacements
        self.eager, self.exact = self._draw()

    def _run(self, factor, **dtypes):
        module = self.program.load(**self._replacements, **dtypes)
        randn = module.randn
        module.randn = lambda *args, scale=1.0: randn(*args, scale=scale * factor)
        with self._context():
            return results(module, module.f)

    def _draw(self, factor=1):
        casts = _Casts()
        with casts.recording():
            eager = self._run(factor)
        with casts.replaying():
            return eager, self._run(factor, **_FLOAT64)

    @functools.cached_property
    def _other_draws(self):
        program = self.program
        names = names_in(*program.decorators, *program.body, *program.inputs.values())
        coarsest = "bfloat16" if {"HALF", "autocast"} & names else program.dtype
        eps = torch.finfo(getattr(torch, coarsest)).eps
        return [self._draw(1 + nudge * eps) for nudge in _NUDGES]

    def _in_range(self, label, exact):
        dtype = self.eager[label].dtype
        return exact.abs() <= (torch.finfo(dtype).max if dtype.is_floating_point else math.inf)

    def _eager_error(self, label, eager, exact):
        eager, exact = numbers(eager[label]), numbers(exact[label])
        return largest((eager - exact)[self._in_range(label, exact)])

    def _eps(self, label):
        dtype = self.eager[label].dtype
        return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0

    def bound(self, label, second_hearing=True):
        """The largest error that this tensor may have."""
        exact = numbers(self.exact[label])
        size = largest(exact[self._in_range(label, exact)])
        draws = [(self.eager, self.exact), *(self._other_draws if second_hearing else ())]
        eager_error = max(self._eager_error(label, *draw) for draw in draws)
        reordered = _FLOAT32_SUMS * max(size, 1.0) if second_hearing and self._eps(label) else 0
        return 2 * eager_error + self._eps(label) * size + reordered

    def accepts(self, label, actual):
        """Which of its elements are right."""
        actual, eager, exact = map(numbers, (actual, self.eager[label], self.exact[label]))
        # An overflow is a rounding too, so there a value may follow either of the two.
        overflows = ~(eager.isfinite() & self._in_range(label, exact))
        for second_hearing in (False, True):
            close = functools.partial(
                actual.isclose, atol=self.bound(label, second_hearing), equal_nan=True
            )
            right = close(exact, rtol=0) | (overflows & close(eager, rtol=self._eps(label)))
            if right.all():
                break
        return right
