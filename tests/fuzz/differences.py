"""List the ways in which a run differs from eager's."""

import dataclasses
import re

import torch

from fuzz.limits import LIMITS
from fuzz.reference import largest, numbers

WARNED = "ntcompile warned"
# The share of an error by which a like one may differ from it.
_LIKE_ERRORS = 1 / 16


@dataclasses.dataclass
class Difference:
    # Such as "raises", "output values" or "gradient strides".
    kind: str
    label: str = ""
    detail: str = ""
    # The exception, the tensor or the fact that differs.
    got: object = None
    # How far apart two tensors may be that are wrong in the same way.
    tolerance: float = 0.0
    # The name of the limit that allows it.
    limit: str | None = None

    def is_like(self, other):
        if (self.kind, self.label) != (other.kind, other.label):
            return False
        ours, theirs = self.got, other.got
        if self.kind == "raises":
            same_origin = (ours.type, ours.place) == (theirs.type, theirs.place)
            return same_origin and _sizes_named(ours) <= _sizes_named(theirs)
        if isinstance(ours, torch.Tensor):
            return bool(numbers(ours).isclose(numbers(theirs), 0, other.tolerance, True).all())
        return ours == theirs

    def __str__(self):
        return f"{self.label} {self.detail}".strip()


def _sizes_named(raised):
    return set(re.findall(r"L\[\S+?\.size\(\)\[\d+\]", raised.message))


def _strides(tensor):
    return [
        stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()
    ]


def _aliases(tensors, label):
    """Gradients are left out: autograd may or may not hand one tensor to two inputs."""
    if "gradient" in label or not tensors[label].numel():
        return []
    address = tensors[label].untyped_storage().data_ptr()
    return [
        k
        for k, t in tensors.items()
        if "gradient" not in k and t.untyped_storage().data_ptr() == address
    ]


def _facts(tensors, label):
    tensor = tensors[label]
    return {
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "strides": _strides(tensor),
        "aliasing": _aliases(tensors, label),
        "requires_grad": tensor.requires_grad,
    }


def _limit_that_allows(label, run, reference, right):
    for name, limit in LIMITS.items():
        for accepts in limit(reference.program, run.made):
            if (right := right | accepts(label, run.tensors[label])).all():
                return name
    return None


def _in_values(role, label, run, reference):
    actual = run.tensors[label]
    if (right := reference.accepts(label, actual)).all():
        return
    got, eager = (numbers(t)[~right] for t in (actual, reference.eager[label]))
    worst, bound = (got - eager).abs().argmax(), reference.bound(label)
    detail = (
        f"{len(got)} of {right.numel()} are wrong, such as {got[worst]:.8g} for eager's "
        f"{eager[worst]:.8g}, and the bound is {bound:.3g}"
    )
    limit = _limit_that_allows(label, run, reference, right)
    tolerance = bound + _LIKE_ERRORS * largest(got - eager)
    yield Difference(f"{role} values", label, detail, actual, tolerance, limit)


def _in_tensor(label, run, reference):
    role, actual, eager = label.split("'")[1], run.tensors.get(label), reference.eager.get(label)
    if actual is None:
        # To autograd, None is a gradient of zeros.
        if role != "gradient" or eager.any():
            yield Difference(f"{role} missing", label, "it is None")
    elif eager is None:
        if role != "gradient" or actual.any():
            yield Difference(
                f"{role} values", label, "eager's is None", actual, _LIKE_ERRORS * largest(actual)
            )
    else:
        got, expected = _facts(run.tensors, label), _facts(reference.eager, label)
        for fact in (fact for fact in got if got[fact] != expected[fact]):
            detail = f"{got[fact]}, and eager's is {expected[fact]}"
            yield Difference(f"{role} {fact}", label, detail, got[fact])
        if actual.shape == eager.shape:
            yield from _in_values(role, label, run, reference)


def differences(run, reference):
    found = [Difference(WARNED, detail=message) for message in run.confessions]
    if run.raised:
        return [*found, Difference("raises", detail=str(run.raised), got=run.raised)]
    labels = reference.eager | run.tensors
    return [*found, *(each for label in labels for each in _in_tensor(label, run, reference))]
