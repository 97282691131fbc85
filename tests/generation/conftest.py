import pytest
import torch
from compiled import Compiled
from graph_stand_in import StandIn
from numerics import DEVICE

from ntcompile import backend
from ntcompile.generation import graphs, runner, saved


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    """A test sees its graphs being compiled, whatever another has saved."""
    monkeypatch.setattr(saved.SavedGraphs, "bind", lambda *_: None)


@pytest.fixture
def stand_in(monkeypatch):
    """Without a GPU, steps are recorded and replayed all the same."""
    stand_in = StandIn()
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "recorder_for", lambda _: stand_in.record)
    return stand_in


@pytest.fixture
def reports(monkeypatch, stand_in):
    """What was fused in each graph. Without a GPU, this also spares compiling C++."""

    def compile_graph(module, inputs, options):
        found.append(Compiled(inductor=DEVICE == "cuda"))
        return found[-1](module, inputs, options={"ntops.force": False, **options})

    found = []
    monkeypatch.setattr(backend, "backend", compile_graph)
    return found


@pytest.fixture
def traced(monkeypatch, stand_in):
    """Dynamo's graphs, which run as they are. For tests of the engine, and not of the kernels."""

    def keep(module, inputs, options):
        found.append(module)
        return module.forward

    found = []
    monkeypatch.setattr(backend, "backend", keep)
    if DEVICE == "cpu":
        monkeypatch.setattr("ntcompile.ops.base.runs_on", lambda _: False)
    return found


@pytest.fixture
def in_eager(traced):
    """The engine, with no time spent on tracing."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def steps(monkeypatch):
    """Each step that is launched: the prompt tokens that it reads, and the rows that it samples."""

    def launch(self, step, *sizes):
        if self.backend is not None:  # The probe has an engine too.
            seen.append((sum(c.stop - c.start for c in step.chunks), len(step.sampled)))
        return original(self, step, *sizes)

    seen, original = [], runner.Runner.launch
    monkeypatch.setattr(runner.Runner, "launch", launch)
    return seen
