"""Read a call as rows times one matrix.

`einsum` gives that as a `bmm`, and so does `matmul` where it cannot view its batches as rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import aten, calls, shape, value
from ntcompile.fx.search import first_input, upstream, walk_while
from ntcompile.fx.sizes import equal, known
from ntcompile.fx.views import is_reshape

MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def _keeps_matrices(node: Node) -> bool:
    is_move = calls(node, aten.expand) or is_reshape(node)
    return is_move and equal(shape(node)[-2:], shape(first_input(node))[-2:])


def _lone_matrix(batches: Node) -> Node | None:
    """The matrix that each batch has. Its leading dimensions, if any, have size one."""
    sources = walk_while(batches, _keeps_matrices)
    return next((node for node in sources if known(math.prod(shape(node)[:-2]) == 1)), None)


def since_last_matmul(node: Node) -> Iterator[Node]:
    """`node`, and what it is computed from with no matmul between."""
    return upstream([node], lambda step: not calls(step, aten.mm, aten.addmm, aten.bmm))


def as_rows(edit: Editor, node: Node) -> Node:
    *batches, width = shape(node)
    is_flat = len(batches) == 1
    return node if is_flat else edit.reshape(node, edit.find_sizes([math.prod(batches), width]))


def as_matrix(edit: Editor, node: Node) -> Node:
    """A view without the leading dimensions, which have size one."""
    leading = list(range(value(node).ndim - 2))
    return edit.call(aten.squeeze.dims, node, leading) if leading else node


class Matmul(NamedTuple):
    """`node` is `x @ matrix + bias`."""

    node: Node
    x: Node
    matrix: Node
    bias: Node | None = None

    @classmethod
    def of(cls, node: Any) -> Matmul | None:
        if calls(node, aten.mm.default, aten.addmm.default):
            return cls(node, *node.args[-2:], *node.args[:-2])
        # With nothing to sum it is an outer product, as of RoPE's frequencies and positions.
        if not calls(node, aten.bmm.default) or known(shape(first_input(node))[-1] == 1):
            return None
        matrix = _lone_matrix(node.args[1])
        return cls(node, first_input(node), matrix) if matrix else None

    @property
    def rows(self) -> Any:
        return math.prod(shape(self.node)[:-1])

    @property
    def is_scaled(self) -> bool:
        return any(scale != 1 for scale in self.node.kwargs.values())
