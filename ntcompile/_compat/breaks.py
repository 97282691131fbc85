"""Where Dynamo breaks a graph, and why."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from ntcompile._compat.overrides import patched

_TORCH = Path(torch.__file__).parent
_EXPLANATION = re.compile(r"Explanation: (.+?)(?:\.\s|\.?$)", re.MULTILINE)


def line_of(error: BaseException) -> str | None:
    """The innermost line outside PyTorch that Dynamo was tracing."""
    frames = getattr(error, "real_stack", None) or ()
    outside = [f for f in frames if not Path(f.filename).is_relative_to(_TORCH)] or frames
    return f"{outside[-1].filename}:{outside[-1].lineno}" if outside else None


def _reason_of(error: BaseException) -> str:
    kind, _, rest = str(error).strip().partition("\n")
    return f"{kind}: {found[1]}" if (found := _EXPLANATION.search(rest)) else kind


@contextlib.contextmanager
def reported_to(note: Callable[[str, str], None]) -> Iterator[None]:
    """`note` gets the reason and the line of each break in this thread.

    Dynamo's own list leaves out those in loops, for which it gives the whole frame to eager.
    """
    log, thread = InstructionTranslatorBase.log_graph_break, threading.get_ident()

    def log_and_note(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if threading.get_ident() == thread:
            note(_reason_of(exc), line_of(exc) or f"{self.f_code.co_filename}:{self.lineno}")
        log(self, code_options, reason, exc)

    with patched(InstructionTranslatorBase, log_graph_break=log_and_note):
        yield
