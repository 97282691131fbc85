from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ntcompile._compat.overrides import copied
from ntcompile.report import GRAPH_BREAK, Declined, Report


def explain(model: Callable[..., Any], **compile_kwargs: Any) -> Callable[..., Report]:
    """Report what `torch.compile(model, backend="ntops", **compile_kwargs)` does with a call.

    The returned function takes the model's arguments, and runs the model once. No kernel is
    generated for what is left to Inductor, and no cache is read or written.
    """
    if (backend := compile_kwargs.pop("backend", "ntops")) != "ntops":
        raise ValueError(f'explain reports on the "ntops" backend, not on {backend!r}')
    # Not before now: they import Triton, which a command first has to set up.
    from ntcompile._compat import breaks, dynamo, inductor
    from ntcompile.backend import compile_graph

    model = dynamo.uncompiled(model)
    if isinstance(model, torch.nn.Module) and dynamo.only_calls_forward(model):
        model = model.forward

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        # Dynamo meets each again in every frame that it has left to eager.
        graph_breaks: dict[str, Declined] = {}

        def record(
            module: Any, inputs: Sequence[Any], mode: Any = None, options: Any = None
        ) -> Any:
            # Dynamo may abandon a graph and trace the frame again, so only a finished one counts.
            found = Report()
            note_frame()
            compile_graph(module, inputs, mode, options, found, inductor.skip_codegen)
            report._add(found)
            return dynamo.without_aot_autograd(module)

        def note_break(reason: str, line: str) -> None:
            note_frame()
            graph_breaks.setdefault(line, Declined(GRAPH_BREAK, reason, line))

        with dynamo.apart_from_other_compiles() as note_frame, breaks.reported_to(note_break):
            torch.compile(_with_own_code(model), backend=record, **compile_kwargs)(*args, **kwargs)
        report.declined[:0] = graph_breaks.values()
        return report

    return run


def _with_own_code(function: Any) -> Any:
    """The same function, but its graphs do not count towards the original's recompile limit."""
    if isinstance(function, types.MethodType):
        return types.MethodType(_with_own_code(function.__func__), function.__self__)
    is_plain = isinstance(function, types.FunctionType)
    return copied(function, function.__globals__) if is_plain else function
