"""How much of the compiler a sequence runs, and how small the engine's steps are."""

import contextlib
from unittest import mock

import torch
from compiled import Compiled
from graph_stand_in import StandIn
from graph_store import saving_traces
from numerics import DEVICE

from ntcompile import backend
from ntcompile.generation import engine, graphs, scheduler
from ntcompile.generation.saved import SavedGraphs
from ntcompile.generation.scheduler import Limits

# And their shares of the sequences. "traced" runs Dynamo's graph as it is, under its guards.
MODES = {"eager": 62, "traced": 35, "fused": 3}


def _as_traced(module, inputs, options):
    """A number's tensor would be copied from the host, which a CUDA graph cannot hold."""
    for node in module.graph.find_nodes(op="call_function", target=torch.tensor):
        if isinstance(node.args[0], (int, float)):
            node.target, node.args = torch.full, ((), *node.args)
    module.recompile()
    return module.forward


def _as_fused(module, inputs, options):
    return Compiled(inductor=DEVICE == "cuda")(module, inputs, options=options)


@contextlib.contextmanager
def engine_in(mode, draw, counts):
    limits = Limits(tokens=draw.choice((16, 48, 4096)), rows=draw.choice((2, 512, 512)))
    stand_in = StandIn()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(engine, _FULL_LIMITS=limits, _LONG_PROMPT=17))
        stack.enter_context(mock.patch.object(scheduler, "_LEAST_TEXTS_FOR_ROWS", 3))
        if DEVICE == "cpu":
            stack.enter_context(
                mock.patch.object(graphs, "recorder_for", lambda _: stand_in.record)
            )
        if mode == "fused":
            torch._dynamo.reset()
            stack.callback(torch._dynamo.reset)
        elif DEVICE == "cpu":  # The sampler's reference is much faster than the interpreter.
            stack.enter_context(mock.patch("ntcompile.ops.base.runs_on", lambda _: False))
        if mode == "eager":
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if mode == "traced":
            stack.enter_context(saving_traces())
        else:
            stack.enter_context(mock.patch.object(SavedGraphs, "bind", lambda *_: None))
        compile_graph = _as_fused if mode == "fused" else _as_traced
        stack.enter_context(mock.patch.object(backend, "backend", compile_graph))
        yield
    counts["replays"] += stand_in.replays
