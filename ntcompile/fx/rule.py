"""A rule, and what it returns."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.geometry import same_values
from ntcompile.fx.nodes import value
from ntcompile.fx.search import upstream
from ntcompile.fx.views import view_root
from ntcompile.ops import OPS

Found = TypeVar("Found")


class Decline(Exception):
    """A near miss. The message completes "it was left to Inductor because ..."."""


def require(found: Found | None, reason: str) -> Found:
    """Decline unless `found` is true, and return it."""
    if not found:
        raise Decline(reason)
    return found


@dataclasses.dataclass(kw_only=True)
class Match:
    """The subgraph from `inputs` to `root`, and how to put an op in its place."""

    root: Node
    # The data comes first: its dtype is a precision that the formula may round to.
    inputs: Sequence[Node | None] = ()
    rewrite: Callable[[Editor], Any]
    # Further results of the subgraph, in a backward pass.
    gradients: Sequence[Node] = ()
    # Why a part that the rule usually takes in is left to Inductor.
    left_out: str | None = None

    def interior(self) -> set[Node]:
        """The tensors between the inputs and the root, both ends left out."""
        inputs = [node for node in self.inputs if node is not None]
        origins = set(map(view_root, inputs))

        @functools.cache
        def is_inside(node: Node) -> bool:
            is_number = not isinstance(value(node), (torch.Tensor, list, tuple))
            is_outside = is_number or view_root(node) in origins
            return not (is_outside or any(same_values(node, given) for given in inputs))

        operands = (node for end in (self.root, *self.gradients) for node in end.all_input_nodes)
        return set(filter(is_inside, upstream(operands, is_inside, math.inf)))


def first_match(match: Callable[[Any], Match | None], readings: Iterable[Any]) -> Match | None:
    """That of the first reading that holds. If none does, the last near miss is declined."""
    near_miss = None
    for reading in readings:
        try:
            if found := match(reading):
                return found
        except Decline as decline:
            near_miss = decline
    if near_miss is not None:
        raise near_miss
    return None


class Stage(enum.IntEnum):
    """When a rule runs. The first stage sees Dynamo's graph, and the others functional ATen."""

    PRESERVE = enum.auto()
    PATTERN = enum.auto()
    PREPARE = enum.auto()
    FUSION = enum.auto()
    CLEAN_UP = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    """`match` is tried at each call of `anchors`, and does not change the graph.

    It returns a `Match`, or None where nothing looks alike. At a near miss it raises `Decline`.
    """

    name: str
    stage: Stage
    anchors: tuple[Any, ...]
    match: Callable[[Node], Match | None]
    # False for a rule among the patterns that only respells a subgraph.
    fuses: bool = True

    @property
    def is_reported(self) -> bool:
        """Whether it has a count in `explain`."""
        return self.fuses and self.stage not in (Stage.PREPARE, Stage.CLEAN_UP)


def rule(name: str, stage: Stage, *anchors: Any, fuses: bool = True) -> Callable[[Any], Rule]:
    """Make a `Rule` of its `match`. An anchor may be the class of one of our ops."""
    targets = tuple(a.overload if a in OPS.values() else a for a in anchors)
    return lambda match: Rule(name, stage, targets, match, fuses)
