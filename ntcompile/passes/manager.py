"""Run the rules over each graph, stage by stage, and keep the account that `explain` gives."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, GraphModule, Node

from ntcompile._compat.dynamo import graph_modules
from ntcompile._compat.inductor import CustomGraphPass
from ntcompile.errors import BugWarning
from ntcompile.fx.checks import require_room_for_a_kernel
from ntcompile.fx.editing import Editor, detach_sizes, refresh_views
from ntcompile.fx.memo import remembering
from ntcompile.fx.motion import erase_unused
from ntcompile.fx.nodes import calls_of, is_backward, source_line
from ntcompile.fx.our_ops import our_op
from ntcompile.fx.rule import Decline, Match, Rule, Stage
from ntcompile.fx.scalars import assuming
from ntcompile.fx.training import saved_by_eager
from ntcompile.layers.expansion import Expansion, NotExpandable
from ntcompile.ops import CachedAttention
from ntcompile.ops.devices import INTERPRETED
from ntcompile.passes import checkpointing, descent, dynamic_floats, ranking
from ntcompile.passes.coverage import count_operators
from ntcompile.passes.options import Options
from ntcompile.passes.registry import REPEATED_LAYERS, RULES
from ntcompile.patterns.attention.preserve_sdpa import restore
from ntcompile.repairs import attention_rewrite, torch_bugs
from ntcompile.report import Declined, Report
from ntcompile.runtime.cache import fingerprint
from ntcompile.runtime.trace import log_artifact

_CHANGING_NUMBER = (
    "it needs a constant, and has a dynamic factor, exponent or other number that changes from "
    "call to call"
)


class Passes(CustomGraphPass):
    """Inductor calls this on each functional graph, after `preserve` has seen Dynamo's."""

    def __init__(
        self,
        module: GraphModule,
        options: Options,
        user_passes: list[Any],
        report: Report | None,
        expansion: Expansion | None = None,
    ) -> None:
        self.options, self.expansion = options, expansion
        self.user_passes = user_passes
        self.floats = dynamic_floats.find_floats(module)
        self.settings = dynamic_floats.find_settings(self.floats)
        # A user's pattern comes before ours, which might take a part of it.
        rules = [*(user.rule for user in options.patterns), *RULES]
        self.rules = [rule for rule in rules if options.descent or rule is not descent.match]
        self.cacheable = report is None and options.dump is None
        self.report = report or Report()
        self.faulty: set[str] = set()

    def uuid(self) -> Any:
        """Part of Inductor's cache keys. None turns the caches off, so that the passes run."""
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.user_passes]
        if not self.cacheable or None in theirs:
            return None
        return repr(
            (fingerprint(), self.options, list(self.settings), INTERPRETED, theirs, self.expansion)
        )

    def preserve(self, module: GraphModule) -> None:
        """The first stage, also in subgraphs such as a checkpointed block."""
        self.settings = torch_bugs.specialise_overlooked(module, self.settings)
        modules = graph_modules(module)
        for inner in modules:
            if self._run(Stage.PRESERVE, inner.graph):
                inner.recompile()
        for inner in modules:
            checkpointing.follow_policy(inner)

    def __call__(self, graph: Graph) -> None:
        for user_pass in self.user_passes:
            user_pass(graph)
        self._log("ntops_graph_before", graph)
        with remembering(graph):
            with self._contained("detach_sizes"):
                detach_sizes(graph)
            erase_unused(graph)
            saved_by_eager(graph)  # Asked now, while the backward is still eager's.
            self._recognise(graph)
            for stage in (Stage.PREPARE, Stage.FUSION):
                self._run(stage, graph)
            self._expand(graph)
            self._run(Stage.CLEAN_UP, graph)
        with self._contained("refresh_views"):
            refresh_views(graph)
        with self._contained("inductor_rewrite"):
            attention_rewrite.allow_only_where_right(graph)
        self._give_run_options(graph)
        graph.lint()
        self._log("ntops_graph_after", graph)
        if not self.cacheable:
            self.report._operators.update(count_operators(graph, self.options.force))
        torch_bugs.give_assertions_a_value(graph)  # Last, or they would count as operators.

    def _expand(self, graph: Graph) -> None:
        if self.expansion is not None:
            with self._contained(REPEATED_LAYERS), contextlib.suppress(NotExpandable):
                self.expansion(graph)
            self.expansion.require_done()

    def _recognise(self, graph: Graph) -> None:
        for node in calls_of(graph, *restore.anchors):
            self._apply(restore, node)
        settings = dynamic_floats.Settings(graph, self.settings)
        self._run(Stage.PATTERN, graph, settings)
        if settings.inputs:
            with assuming(graph, settings.values):
                for rule, node in self._anchors(Stage.PATTERN, graph):
                    if match := self._peek(rule, node):
                        settings.need(match.interior())
        settings.retrace_if_needed()

    def _anchors(self, stage: Stage, graph: Graph) -> Iterator[tuple[Rule, Node]]:
        for rule in self.rules:
            if rule.stage is not stage:
                continue
            for node in calls_of(graph, *rule.anchors):
                if rule.name in self.options.disable:
                    self._note_skipped(rule, node)
                    break
                if not (rule.is_reported and is_backward(node)):
                    yield rule, node

    def _note_skipped(self, rule: Rule, first_anchor: Node) -> None:
        if all(declined.pattern != rule.name for declined in self.report.declined):
            self._decline(rule, first_anchor, "`ntops.disable` names it")

    def _run(
        self, stage: Stage, graph: Graph, settings: dynamic_floats.Settings | None = None
    ) -> int:
        """Returns the number of rewrites."""
        explains = not self.cacheable and stage is not Stage.PRESERVE
        numbers = dynamic_floats.example_numbers(graph, self.floats) if explains else {}
        rewrites = 0
        for rule, node in self._anchors(stage, graph):
            if numbers and rule.is_reported and self._needs_constants(rule, node, numbers):
                self._decline(rule, node, _CHANGING_NUMBER)
            else:
                rewrites += self._apply(rule, node, settings)
        return rewrites

    def _needs_constants(self, rule: Rule, node: Node, numbers: dict[Any, float]) -> bool:
        """A rule takes a number that may change for any other step, and so cannot name it."""
        if self._peek(rule, node):
            return False
        with assuming(node.graph, numbers):
            return self._peek(rule, node) is not None

    def _peek(self, rule: Rule, node: Node) -> Match | None:
        """The match at `node`, with no record of a near miss."""
        with self._contained(rule.name, node), contextlib.suppress(Decline):
            return self._match(rule, node)
        return None

    def _match(self, rule: Rule, node: Node) -> Match | None:
        if (match := rule.match(node)) is not None and rule.is_reported:
            require_room_for_a_kernel(node)
        return match

    def _apply(
        self, rule: Rule, node: Node, settings: dynamic_floats.Settings | None = None
    ) -> bool:
        """Rewrite the match at `node`, or record why not."""
        edit = None
        try:
            if (match := self._match(rule, node)) is None:
                return False
            if settings is not None and settings.inputs:
                settings.need(match.interior())
            match.rewrite(edit := Editor(match.root))
            left = None if self.options.force else ranking.settle(rule, edit)
        except Exception as error:
            if edit is not None:
                edit.discard()
            is_near_miss = isinstance(error, Decline)
            self._decline(rule, node, str(error) if is_near_miss else self._blame(rule.name, node))
            return False
        counts = {Stage.PATTERN: self.report.fused, Stage.FUSION: self.report.fusions}
        if rule.is_reported and rule.stage in counts and not is_backward(node):
            if left is None:
                counts[rule.stage][rule.name] += 1
            else:
                self._decline(rule, node, left)
        if match.left_out is not None:
            self._decline(rule, node, match.left_out)
        edit.commit()
        return True

    def _decline(self, rule: Rule, node: Node, reason: str) -> None:
        self.report.declined.append(Declined(rule.name, reason, source_line(node)))

    @contextlib.contextmanager
    def _contained(self, name: str, node: Node | None = None) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._blame(name, node)

    def _blame(self, name: str, node: Node | None) -> str:
        """Warn of the exception that is being handled, once for each rule. Returns the reason."""
        if name not in self.faulty:
            self.faulty.add(name)
            place = "a graph" if node is None else source_line(node)
            warnings.warn(
                f"This is a bug in ntcompile: its rule `{name}` raised at {place}, so that "
                f"subgraph is left to Inductor. Please report it.\n{traceback.format_exc()}",
                BugWarning,
                stacklevel=1,
            )
        return "the rule raised, which is a bug in ntcompile"

    def _give_run_options(self, graph: Graph) -> None:
        options = self.options
        for node in filter(our_op, graph.nodes):
            given = {
                "tune": options.max_num_configs if options.tune else None,
                "verify": source_line(node) if options.verify else None,
                "dump": options.dump,
                "force": options.force or None,
            }
            node.kwargs = {**node.kwargs, **{k: v for k, v in given.items() if v is not None}}
            if options.unshared_writes and our_op(node) is CachedAttention:
                node.kwargs = {**node.kwargs, "unshared_writes": True}

    def _log(self, name: str, graph: Graph) -> None:
        log_artifact(name, lambda: graph.python_code("self", verbose=True).src, self.options.dump)
