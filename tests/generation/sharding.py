"""What the tests of tensor parallelism share."""

from unittest import mock

from graph_stand_in import StandIn
from numerics import DEVICE

from ntcompile.generation import graphs
from ntcompile.ops import Gemm

_recorder_for = graphs.recorder_for


class Replays:
    """It takes the place of `recorder_for`, and has a mock for each graph that it records."""

    def __init__(self):
        self.graphs = []

    def __call__(self, device):
        recorder = StandIn().record if DEVICE == "cpu" else _recorder_for(device)
        return lambda launch: self._counted(recorder(launch))

    def _counted(self, replay):
        self.graphs.append(before := mock.Mock())

        def counted():  # The mock must not keep the graph alive.
            before()
            replay()

        return counted

    @property
    def counts(self):
        return [graph.call_count for graph in self.graphs]


def assert_fused(compiled, layers=2):
    """Of a step of a Llama. Each sum's residual and norm are in one launch."""
    calls, (nodes,) = compiled.calls, compiled.graphs
    print(compiled.report.fused, {name: calls[name] for name in calls if "ntcompile" in name})
    assert calls["ntcompile.all_reduce_"] >= 2 * layers and calls["ntcompile.all_gather"] == 1
    assert compiled.report.fused["attention"] == layers
    assert compiled.report.fused["rms_norm"] == 2 * layers + 1
    products = [Gemm.from_arguments(n.args) for n in nodes if n.target is Gemm.overload]
    norms = [*compiled.norms, *(call.prologue for call in products if call.prologue)]
    assert sum(norm.residual is not None for norm in norms) == 2 * layers
    assert len(products) == 4 * layers + 1 and not calls["aten.mm"]
