"""A user's formula  ->  ntcompile::user_kernel

The trace at the example inputs only suggests which nodes the inputs are. The formula is then traced
again on those, and that graph must be there exactly.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from ntcompile._compat import inductor
from ntcompile._compat.fx import FakeTensorMode, faking
from ntcompile.fx.checks import require_private, require_supported
from ntcompile.fx.editing import Editor
from ntcompile.fx.motion import erase_unused
from ntcompile.fx.nodes import argument, dtype, is_pure, is_tensor, shape, value
from ntcompile.fx.rule import Decline, Match, Rule, Stage, require
from ntcompile.fx.scalars import scalar, stored_item
from ntcompile.fx.search import follow_single_user, skip_while, walk_while
from ntcompile.fx.sizes import known
from ntcompile.ops import UserKernel
from ntcompile.ops.user_kernel import register
from ntcompile.pattern import Pattern
from ntcompile.patterns.user.structure import Binding, Overlay, depends_on_sizes

# How many readings of one subgraph are traced before it is declined.
_MAX_TRIES = 16


def _inputs(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="placeholder")


def _result(graph: Graph) -> Node:
    return argument(graph.output_node(), 0)


def _flaw(graph: Graph) -> str | None:
    if not is_tensor(_result(graph)):
        return "must return one tensor"
    if skip_while(_result(graph), depends_on_sizes).op != "call_function":
        return "computes nothing"
    if not all(node.users for node in _inputs(graph)):
        return "must use each of its inputs"
    if not all(is_pure(node) for node in graph.nodes if node.op == "call_function"):
        return "must be plain PyTorch that draws no random numbers and writes to no input"
    if any(scalar(node) is None for node in graph.find_nodes(op="get_attr", sort=False)):
        return "must take each tensor that it uses as an input"
    return None


class UserRule:
    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.key = register(pattern)
        try:
            with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
                examples = pattern.example_inputs
                fakes = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in examples]
                self.module = inductor.trace(pattern.formula, fakes)
        except Exception as error:
            message = f"the formula of pattern {pattern.name!r} cannot be traced on its examples"
            raise ValueError(f"{message}: {error}") from error
        self.graph = self.module.graph
        erase_unused(self.graph)
        if flaw := _flaw(self.graph):
            raise ValueError(f"the formula of pattern {pattern.name!r} {flaw}")
        anchor = skip_while(_result(self.graph), depends_on_sizes).target
        self.rule = Rule(pattern.name, Stage.PATTERN, (anchor,), self.match)

    def __repr__(self) -> str:
        """All that decides which graphs match: its part of the cache key."""
        examples = [(x.shape, x.dtype) for x in self.pattern.example_inputs]
        constants = list(map(stored_item, self.graph.find_nodes(op="get_attr", sort=False)))
        return repr((self.key, self.module.code, examples, constants))

    def match(self, anchor: Node) -> Match | None:
        reason = None
        loose = Overlay(exact=False).bindings(_result(self.graph), anchor)
        for binding in loose[:_MAX_TRIES]:
            try:
                for inputs in itertools.islice(self._readings(binding), _MAX_TRIES):
                    if root := self._exact_root(anchor, inputs):
                        return self._match(root, inputs)
                reason = reason or Decline("its constants or its casts differ from the formula's")
            except Decline as decline:
                reason = reason or decline
        if reason is not None:
            raise reason
        return None

    def _readings(self, binding: Binding) -> itertools.product[tuple[Node, ...]]:
        """Each input is one of the casts and reshapes that the loose overlay skipped."""
        choices = []
        for place, example in zip(_inputs(self.graph), self.pattern.example_inputs):
            steps = walk_while(binding[place], depends_on_sizes)
            choices.append(
                [n for n in steps if (dtype(n), value(n).ndim) == (example.dtype, example.ndim)]
            )
            require(choices[-1], "its inputs differ from the examples in dtype or in rank")
        return itertools.product(*choices)

    def _exact_root(self, anchor: Node, inputs: Sequence[Node]) -> Node | None:
        fakes = [value(node) for node in inputs]
        try:
            with faking(fakes[0]):
                module = inductor.trace(self.pattern.formula, fakes)
        except Exception:  # The user's formula does not take these sizes.
            return None
        overlay = Overlay(exact=True, given=dict(zip(_inputs(module.graph), inputs)))
        roots = follow_single_user(anchor, depends_on_sizes)
        return next((r for r in roots if overlay.bindings(_result(module.graph), r)), None)

    def _match(self, root: Node, inputs: Sequence[Node]) -> Match:
        require_supported(root, *inputs, floats=False)
        for (first, one), (second, other) in itertools.permutations(
            zip(inputs, self.pattern.example_inputs), 2
        ):
            sizes = zip(*map(reversed, (shape(first), shape(second), one.shape, other.shape)))
            broadcasts = any(known(a == 1) and not known(b == 1) and c == d for a, b, c, d in sizes)
            require(not broadcasts, "its inputs are broadcast, and the examples are not")

        def rewrite(edit: Editor) -> None:
            edit.replace(root, *edit.op(UserKernel(inputs=list(inputs), pattern=self.key)))

        found = Match(root=root, inputs=inputs, rewrite=rewrite)
        interior = found.interior()
        computed = (node for node in interior if scalar(node) is None)
        require_private(computed, {*interior, root}, "a step of the formula is")
        return found
