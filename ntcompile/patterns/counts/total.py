"""Read a reduction, in one step or in several, as a count."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, calls, dtype, reduced_dims, shape, value
from ntcompile.fx.rule import require
from ntcompile.fx.search import first_input, follow_single_user, users
from ntcompile.fx.sizes import equal, known, spanning_dims
from ntcompile.patterns.counts.flags import Flags, read_flags, read_truth

REDUCTIONS = (aten.sum, aten.mean, aten.any)
_EXACT_COUNTS = (torch.int32, torch.int64, torch.float32)


def _reduces(node: Node, *kinds: Any) -> bool:
    return calls(node, *kinds) and not (calls(node, aten.any.dims) and node.args[1:2] == ([],))


def _next_step(step: Node) -> Node | None:
    """The reduction of the same kind that is the only use of this one."""
    # `all` is traced as an `any` between two negations.
    between = follow_single_user(step, lambda node: calls(node, aten.logical_not))
    is_direct = len(between) == 1 or (len(between) == 3 and calls(step, aten.any))
    following = users(between[-1])
    is_exact = calls(step, aten.any) or dtype(step) in _EXACT_COUNTS
    if not (is_direct and is_exact and len(following) == 1):
        return None
    kind = step.target.overloadpacket  # type: ignore[union-attr]
    goes_on = _reduces(following[0], kind) and dtype(following[0]) in (dtype(step), torch.int64)
    return following[0] if goes_on else None


class Total(NamedTuple):
    """`node` is the sum, the mean or the `any` of `flags`, which have `sizes`, over `dims`."""

    node: Node
    flags: Flags
    sizes: list[Any]
    dims: list[int]

    @classmethod
    def of(cls, first: Node) -> Total | None:
        if not _reduces(first, *REDUCTIONS):
            return None
        source = first_input(first)
        flags = (read_truth if calls(first, aten.any) else read_flags)(source)
        if flags is None or not (flags.are_binary or dtype(first).itemsize >= 4):
            return None
        total = cls(first, flags, shape(source), reduced_dims(first))._completed()
        if flags.complemented and flags.weights is None and known(value(total.node).numel() == 1):
            # Subtracting it from the size would take a launch.
            flags = dataclasses.replace(flags, negated=not flags.negated, complemented=False)
        return total._replace(flags=flags)

    def _completed(self) -> Total:
        """With the further steps that it takes to leave nothing but the columns."""
        total, origins = self, list(range(len(self.sizes)))
        while len(total._kept) > 1 and len(self.sizes) - 1 in total._kept:
            if (step := _next_step(total.node)) is None:
                break
            if len(origins) > value(total.node).ndim:  # No `keepdim`.
                gone = reduced_dims(total.node)
                origins = [origin for dim, origin in enumerate(origins) if dim not in gone]
            dims = {*total.dims, *(origins[dim] for dim in reduced_dims(step))}
            total = total._replace(node=step, dims=sorted(dims))
        return total

    @property
    def _kept(self) -> list[int]:
        return [dim for dim in spanning_dims(self.sizes) if dim not in self.dims]

    def counted_per(self, matmul: Node) -> str:
        if not (kept := self._kept):
            return "all"
        same_columns = equal(self.sizes[-1:], shape(matmul)[-1:])
        require(same_columns, "it counts in another shape than the matmul's")
        if kept == [len(self.sizes) - 1]:
            return "column"
        apart = "it counts the columns of some rows apart from the others'"
        require(len(self.sizes) - 1 not in kept, apart)
        return "row"

    def replace(self, edit: Editor, counts: Node, per: str) -> None:
        if per == "row" and not known(value(self.node).numel() == value(counts).numel()):
            by_token = edit.reshape(counts, [*edit.find_sizes(self.sizes[:-1]), 1])
            counts = edit.call(aten.sum.dim_IntList, by_token, self.dims)
        (size,) = edit.find_sizes([math.prod(self.sizes[dim] for dim in self.dims)])
        if self.flags.complemented:
            counts = edit.call(aten.add.Tensor, edit.call(aten.neg.default, counts), size)
        if calls(self.node, aten.mean):
            counts = edit.call(aten.div.Tensor, edit.cast(counts, torch.float64), size)
        elif calls(self.node, aten.any):
            counts = edit.call(aten.gt.Scalar, counts, 0)
        edit.replace(self.node, edit.cast(counts, dtype(self.node)))
