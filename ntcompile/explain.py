from __future__ import annotations

import contextlib
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from ntcompile.report import Report

_calls = itertools.count()


def explain(model: Callable[..., Any], **compile_kwargs: Any) -> Callable[..., Report]:
    """Report what `torch.compile(model, backend="ntops", **compile_kwargs)` does with a call.

    The returned function takes the model's arguments, and runs the model once. No kernel is
    generated for what is left to Inductor, and no cache is read or written.
    """
    if (backend := compile_kwargs.pop("backend", "ntops")) != "ntops":
        raise ValueError(f'explain reports on the "ntops" backend, not on {backend!r}')
    if isinstance(model, torch._dynamo.eval_frame.OptimizedModule):
        model = model._orig_mod
    model = torch._dynamo.eval_frame.innermost_fn(model)

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        with _apart_from_other_compiles() as note_frame:
            backend = _recorder(report, note_frame)
            torch.compile(_fresh_frame(model), backend=backend, **compile_kwargs)(*args, **kwargs)
        return report

    return run


@contextlib.contextmanager
def _apart_from_other_compiles() -> Iterator[Callable[[], None]]:
    """After a graph break Dynamo compiles the user's own frames, and would remember doing so."""
    from torch._dynamo import config, pgo
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code

    had_entries: dict[types.CodeType, bool] = {}

    def note_frame() -> None:
        for code in (torch._guards.TracingContext.get_traced_code() or [])[:1]:
            had_entries.setdefault(code, bool(_debug_get_cache_entry_list(code)))

    try:
        with (
            mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
            config.patch(recompile_limit=config.accumulated_recompile_limit),
        ):
            yield note_frame
    finally:
        for code, in_use in had_entries.items():
            if not in_use:
                reset_code(code)


def _fresh_frame(model: Callable[..., Any]) -> Callable[..., Any]:
    """A caller of `model` that is new to Dynamo, so it has no history of shapes or recompiles."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    code = call.__code__.replace(co_name=f"explained_{next(_calls)}")
    return types.FunctionType(
        code, {"__name__": "explained", "__builtins__": __builtins__}, closure=call.__closure__
    )


def _recorder(report: Report, note_frame: Callable[[], None]) -> Callable[..., Any]:
    from ntcompile.backend import compile_graph

    def skip_codegen(module: Any, *_: Any, **__: Any) -> Any:
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    def record(module: Any, inputs: Sequence[Any], mode: Any = None, options: Any = None) -> Any:
        # Dynamo may abandon a graph and trace the frame again, so only a finished one counts.
        found = Report()
        note_frame()
        compile_graph(module, inputs, mode, options, found, inner_compile=skip_codegen)
        report._add(found)
        return module.forward

    return record
