"""The bugs of PyTorch's compiler that ours inherits. No other difference from eager is excused.

A bug excuses a difference only if that is its symptom, the program holds its trigger, and plain
Inductor shows a like error. The program is then judged again without the trigger.
"""

import dataclasses
import re
from collections.abc import Callable

import torch

from fuzz.differences import Difference
from fuzz.program import target

_OVERWRITTEN = r"raises: RuntimeError .* modified by an inplace operation"


@dataclasses.dataclass(frozen=True)
class Bug:
    name: str
    # Matches the kind of a difference, then a colon and its detail.
    symptom: str
    # Yields the program with fewer triggers, and nothing if it has none.
    without_trigger: Callable
    # Whether ours and Inductor's, which both have the symptom, are the same error.
    are_alike: Callable = Difference.is_like

    def shows_in(self, difference):
        return re.match(self.symptom, f"{difference.kind}: {difference.detail}")

    def spared(self, program):
        return [other for other in self.without_trigger(program) if other.runs_in_eager()]

    def explains(self, program, ours, inductors):
        return bool(
            self.shows_in(ours)
            and any(self.shows_in(theirs) and self.are_alike(ours, theirs) for theirs in inductors)
            and any(self.without_trigger(program))
        )


def _without_ranges(program):
    before = [line for line in program.before if "mark_dynamic" not in line]
    if before != program.before:
        yield program.but(before=before)


def _without_each_late_write(program):
    """One at a time, or a write that stops Inductor would excuse another that stops only us."""
    for dropped in dict.fromkeys(program.after):
        yield program.but(after=[line for line in program.after if line != dropped])


def _rewriting(pattern, replacement):
    def without_trigger(program):
        if (body := [re.sub(pattern, replacement, line) for line in program.body]) != program.body:
            yield program.but(body=body)

    return without_trigger


_without_inner_gradients = _rewriting(
    r"torch\.autograd\.grad\((.*), \w+, create_graph=True\)\[0\]", r"\1"
)


def _without_writes(is_trigger):
    """`is_trigger` takes a tensor that the function writes to, and the function's inputs."""

    def without_trigger(program):
        values, body = program.values(), []
        inputs = [values[name] for name in program.inputs]
        for line in program.body:
            write = re.match(r"(?:\w+ = )?(\w+).*(_\(|\] = )", line)
            if not (write and is_trigger(values[write[1]], inputs)):
                body.append(line)
            elif target(line):
                body.append(line.replace("_(", "("))
        if body != program.body:
            yield program.but(body=body)

    return without_trigger


def _sharers(tensor, inputs):
    storages = (each.untyped_storage() for each in inputs if isinstance(each, torch.Tensor))
    return sum(storage is tensor.untyped_storage() for storage in storages)


def _is_expanded(tensor, _):
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


BUGS = [
    Bug(
        "a declared range is refused",
        r"raises: ConstraintViolationError",
        _without_ranges,
    ),
    Bug(
        "the backward saves what eager's does not",
        _OVERWRITTEN,
        _without_each_late_write,
    ),
    Bug(
        "an output is a view that cannot be written to",
        r"raises: RuntimeError .* of CompiledFunctionBackward is a view and is being modified",
        _without_each_late_write,
    ),
    Bug(
        "there is no second derivative",
        r"raises: RuntimeError .* (support double backward|appears to not have been used)"
        r"|output requires_grad: False|gradient missing",
        _without_inner_gradients,
        # AOTAutograd refuses it if a saved tensor happens to require a gradient, or else drops it.
        are_alike=lambda ours, theirs: True,
    ),
    Bug(
        "a second derivative is left out of a sum",
        r"gradient values",
        _without_inner_gradients,
    ),
    Bug(
        "no recomputed value equals the rounded maximum",
        r"gradient values: .* such as nan ",
        _rewriting(r"(\w+)\.amax\(", r"\1.detach().amax("),
    ),
    Bug(
        "the backward reads an input after the forward wrote to it",
        f"gradient values|{_OVERWRITTEN}",
        _without_writes(_sharers),
    ),
    Bug(
        "a write changes a gradient's layout",
        r"gradient strides",
        _without_writes(lambda tensor, _: tensor.requires_grad),
    ),
    Bug(
        "a write to an expanded tensor is lost",
        r"(output|input) values",
        _without_writes(_is_expanded),
    ),
    Bug(
        "inputs of dynamic size that share memory cannot be written to",
        r"raises: RuntimeError .* !size_bytes_is_heap_allocated_",
        _without_writes(lambda tensor, inputs: _sharers(tensor, inputs) > 1),
    ),
]
