"""Make a failing program smaller for as long as it fails in the same way."""

import time

import torch

from fuzz.program import names_in, target


def _pruned(program):
    """Without the lines and inputs that nothing reads."""
    live, body = set(program.outputs), []
    for line in reversed(program.body):
        if target(line) in (None, *live) or "_(" in line:
            live |= names_in(line)
            body.insert(0, line)
    live |= names_in(*(program.inputs[name] for name in program.inputs.keys() & live))
    dead = program.inputs.keys() - live
    return program.but(
        body=body,
        inputs={name: value for name, value in program.inputs.items() if name in live},
        defaults={name: value for name, value in program.defaults.items() if name in live},
        **{
            field: [line for line in getattr(program, field) if not names_in(line) & dead]
            for field in ("before", "after", "trained")
        },
    )


def _simpler(program):
    """Changes to a program's fields, the boldest first."""
    yield from ({"calls": 1}, {"checkpoint": None}, {"options": {}}, {"trained": [], "after": []})
    yield {"dtype": "float32"}
    for field in ("outputs", "decorators", "before", "after", "trained"):
        lines = getattr(program, field)
        yield from ({field: lines[:i] + lines[i + 1 :]} for i in range(len(lines)))
    values = program.values()
    for i, line in reversed(list(enumerate(program.body))):
        head, tail, name = program.body[:i], program.body[i + 1 :], target(line)
        if name is None:
            yield {"body": head + tail}
        elif isinstance(value := values[name], torch.Tensor) and value.is_floating_point():
            shape = "".join(f", {size}" for size in value.shape)
            yield {
                "body": head + tail,
                "inputs": program.inputs | {name: f"randn({i}{shape})"},
                "trained": program.trained + [name] * value.requires_grad,
            }
    for name in filter(None, map(target, program.body)):
        if name not in program.outputs:
            yield {"outputs": [name]}


def shrink(program, still_fails, seconds=60):
    deadline, tried = time.monotonic() + seconds, {program.source}
    while True:
        for change in _simpler(program):
            if time.monotonic() > deadline:
                return program
            smaller = _pruned(program.but(**change))
            if smaller.source in tried:
                continue
            tried.add(smaller.source)
            if smaller.runs_in_eager() and still_fails(smaller):
                program = smaller
                break
        else:
            return program
