import pytest
from compiled import Compiled
from numerics import DEVICE

from ntcompile import backend


@pytest.fixture
def reports(monkeypatch):
    """What was fused in each graph. Without a GPU, this also spares compiling C++."""

    def compile_graph(module, inputs, options):
        found.append(Compiled(inductor=DEVICE == "cuda"))
        return found[-1](module, inputs, options={"ntops.force": False, **options})

    found = []
    monkeypatch.setattr(backend, "backend", compile_graph)
    return found
