"""What `explain` returns."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ntcompile.tables import format_table

INDUCTOR, LIBRARY, NINETOOTHED, VIEW = _RUNNERS = ("inductor", "library", "ninetoothed", "view")
GRAPH_BREAK = "graph break"


@dataclasses.dataclass(frozen=True)
class Declined:
    """A near miss that was left to Inductor, or a place where Dynamo broke the graph.

    `pattern` names a pattern or a fusion, or is "graph break". `source` is the user's `file:line`.
    """

    pattern: str
    reason: str
    source: str


@dataclasses.dataclass(frozen=True)
class Operator:
    """An operator's calls in the forward. `runner` is who runs them."""

    name: str
    calls: int
    runner: str


@dataclasses.dataclass
class Report:
    """What the backend fused, what it declined, and who runs each operator.

    `fused` counts the patterns, and `fusions` the steps that joined them into larger kernels.
    """

    fused: Counter[str] = dataclasses.field(default_factory=Counter)
    declined: list[Declined] = dataclasses.field(default_factory=list)
    _operators: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter, repr=False)
    fusions: Counter[str] = dataclasses.field(default_factory=Counter)

    @property
    def coverage(self) -> list[Operator]:
        """The leftovers, the most frequent first; then our kernels; then the free views."""
        operators = [Operator(name, n, runner) for (name, runner), n in self._operators.items()]
        return sorted(operators, key=lambda o: (max(_RUNNERS.index(o.runner), 1), -o.calls, o.name))

    def to_json(self) -> str:
        fields = {
            "fused": dict(self.fused),
            "fusions": dict(self.fusions),
            "declined": [dataclasses.asdict(declined) for declined in self.declined],
            "coverage": [dataclasses.asdict(operator) for operator in self.coverage],
        }
        return json.dumps(fields, indent=2)

    def __str__(self) -> str:
        declined = [(d.pattern, n, d.reason, d.source) for d, n in Counter(self.declined).items()]
        sections: dict[str, tuple[Sequence[str], Iterable[Any]]] = {
            "Fused": (("pattern", "count"), sorted(self.fused.items())),
            "Fusions": (("fusion", "count"), sorted(self.fusions.items())),
            "Declined": (("pattern", "count", "reason", "source"), declined),
            "Operators": (("operator", "calls", "run by"), map(dataclasses.astuple, self.coverage)),
        }
        return "\n\n".join(
            f"{title}\n{format_table(header, rows)}" if (rows := list(found)) else f"{title}: none"
            for title, (header, found) in sections.items()
        )

    def _add(self, other: Report) -> None:
        self.fused += other.fused
        self.fusions += other.fusions
        self.declined += other.declined
        self._operators += other._operators
