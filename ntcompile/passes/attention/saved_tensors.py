"""Give an attention's backward its own copy of what the forward goes on to overwrite.

Inductor drops clones, and computes cheap steps again in the backward, even from an input that has
been written to since.
"""

from __future__ import annotations

from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ntcompile.fx.editing import Editor, update
from ntcompile.fx.nodes import aten, calls, calls_of
from ntcompile.fx.views import first_input, is_identity, skip_while
from ntcompile.ops import OPS, AttentionBackward, Sdpa

_ALWAYS_SAVED = (aten.mm, aten.addmm, aten.bmm, aten.convolution, *OPS)


def _overwritten_inputs(graph: Graph) -> set[Node]:
    """The graph writes to some itself, and returns the new values of the others."""
    outputs = graph.output_node().meta.get("desc") or []
    later = [o.mutated_input for o in outputs if isinstance(o, InputMutationAOTOutput)]
    inputs = (n for n in graph.find_nodes(op="placeholder") if n.meta.get("desc") in later)
    return {*inputs, *map(first_input, calls_of(graph, aten.copy_.default))}


def fuse(graph: Graph) -> None:
    if not (backwards := list(calls_of(graph, AttentionBackward.overload))):
        return
    unstable = _overwritten_inputs(graph)
    for node in graph.nodes:
        if not calls(node, *_ALWAYS_SAVED) and not unstable.isdisjoint(node.all_input_nodes):
            unstable.add(node)

    for backward in backwards:
        statistics = AttentionBackward.from_arguments(backward.args).statistics
        if (statistics := skip_while(statistics, is_identity)).op == "placeholder":
            continue  # A nested region's forward is in a graph of its own.
        forward = first_input(statistics)
        call = OPS[forward.target].from_arguments(forward.args)
        for name in Sdpa.saved:
            if (operand := getattr(call, name)) in unstable:
                copy = Editor(forward).call(aten.maximum.default, operand, operand)
                copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                for node in (forward, backward):
                    update(node, **{name: copy})
