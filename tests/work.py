"""Count the work of our passes, which a clock would measure only on a quiet machine."""

import sys
from unittest import mock

import torch
from compiled import Compiled

from ntcompile.passes.manager import Passes


class _Counted(BaseException):
    """Ends the compile once the passes have run."""


def python_calls(function, *inputs, **options):
    """The calls that the passes make for a function, and their report."""
    calls, run = 0, Passes.__call__

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    def counted(passes, graph):
        sys.setprofile(count)
        try:
            run(passes, graph)
        finally:
            sys.setprofile(None)
        raise _Counted(passes.report)

    torch._dynamo.reset()
    with mock.patch.object(Passes, "__call__", counted), torch.no_grad():
        try:
            torch.compile(function, backend=Compiled(), options=options)(*inputs)
        except _Counted as done:
            return calls, done.args[0]
