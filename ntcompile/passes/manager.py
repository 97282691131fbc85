"""The passes, in order: pin, recognise, fuse, and hand the run-time options to each op."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule, Node

from ntcompile.fusions import FUSIONS
from ntcompile.fx.editing import Editor, detach_sizes, erase_unused
from ntcompile.fx.nodes import as_op, calls, calls_of, is_backward, outputs_of, source_line
from ntcompile.fx.rule import Decline, Rule, require
from ntcompile.ops import OPS, Attention, Sdpa
from ntcompile.ops.devices import INTERPRETED
from ntcompile.options import Options
from ntcompile.passes.coverage import count_operators
from ntcompile.passes.dynamic_floats import DynamicFloats
from ntcompile.patterns import RULES
from ntcompile.patterns.attention import preserve_sdpa
from ntcompile.report import Declined, Report
from ntcompile.runtime.cache import fingerprint
from ntcompile.runtime.trace import log_artifact


class Passes(CustomGraphPass):
    """Inductor calls this on each functional graph, after `pin` has seen Dynamo's."""

    def __init__(
        self, options: Options, user_passes: list[Any], floats: DynamicFloats, report: Report | None
    ) -> None:
        self.floats = floats
        self.options = options
        self.user_passes = user_passes
        self.cacheable = report is None and options.dump is None
        self.report = report or Report()

    def uuid(self) -> Any:
        """Part of Inductor's cache keys. None turns the caches off, so that the passes run."""
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.user_passes]
        if not self.cacheable or None in theirs:
            return None
        return repr((fingerprint(), self.options, INTERPRETED, theirs))

    def pin(self, module: GraphModule) -> None:
        for node in preserve_sdpa.sdpa_calls(module):
            if self._apply(preserve_sdpa.RULE, node):
                node.graph.owning_module.recompile()

    def __call__(self, graph: Graph) -> None:
        for user_pass in self.user_passes:
            user_pass(graph)
        self._log("ntops_graph_before", graph)
        detach_sizes(graph)
        erase_unused(graph)
        training = any(map(is_backward, graph.nodes))
        self._recognise(graph)
        for fusion in FUSIONS:
            if fusion.switch not in self.options.disable and (fusion.in_training or not training):
                erase_unused(graph)
                fusion.apply(graph)
        erase_unused(graph)
        self._give_run_options(graph)
        graph.lint()
        self._log("ntops_graph_after", graph)
        if not self.cacheable:
            self.report._operators.update(count_operators(graph))

    def _recognise(self, graph: Graph) -> None:
        for node in calls_of(graph, Sdpa.overload):
            self.report.fused["attention"] += not is_backward(node)
            _unpin(node)
        self.floats.mark(graph)
        for rule in RULES:
            for node in calls_of(graph, *rule.anchors):
                if not is_backward(node) and self._apply(rule, node):
                    self.report.fused[rule.pattern] += 1
        self.floats.restart_if_needed()

    def _apply(self, rule: Rule, node: Node) -> bool:
        """Rewrite the match at `node`, or record why not."""
        try:
            if (match := rule.match(node)) is None:
                return False
            require(rule.pattern not in self.options.disable, "`ntops.disable` names it")
            if not (self.options.force or INTERPRETED):
                require(match.slower is None, match.slower or "")
            self.floats.rely_on(match.interior())
        except Decline as reason:
            self.report.declined.append(Declined(rule.pattern, str(reason), source_line(node)))
            return False
        match.rewrite(Editor(match.root))
        return True

    def _give_run_options(self, graph: Graph) -> None:
        options = self.options
        for node in graph.nodes:
            if calls(node, *OPS) or (calls(node, auto_functionalized_v2) and node.args[0] in OPS):
                given = {
                    "tune": options.max_num_configs if options.tune else None,
                    "verify": source_line(node) if options.verify else None,
                    "dump": options.dump,
                    "force": options.force or None,
                }
                node.kwargs = {**node.kwargs, **{k: v for k, v in given.items() if v is not None}}

    def _log(self, name: str, graph: Graph) -> None:
        log_artifact(name, lambda: graph.python_code("self", verbose=True).src, self.options.dump)


def _unpin(node: Node) -> None:
    """Autograd is done with the call, so it becomes the plain op."""
    pinned: Any = as_op(node, Sdpa)
    outputs = outputs_of(node)
    call = dataclasses.replace(Attention(**pinned.arguments()), keep_statistics=1 in outputs)
    edit = Editor(node)
    for index, new in enumerate(edit.op(call)):
        if index in outputs:
            edit.replace(outputs[index], new)
