"""Walk a graph from a node: to its sources, and to its users.

Rules are tried at every node. So that the passes take time in proportion to the graph, a search
that may fail has a budget, which is far more than any formula that we know needs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from torch.fx import Node

from ntcompile.fx.nodes import aten, calls, is_backward, is_size

# The nodes that a search visits, or the readings of a node that it tries.
BUDGET = 256
# The steps that a recursive reading follows. A step that branches counts as two.
MAX_DEPTH = 16


def first_input(node: Node) -> Any:
    return node.args[0]


def walk_while(node: Any, through: Any) -> Iterator[Any]:
    """`node`, its source, and so on, ending with the first that `through` rejects."""
    yield node
    while through(node):
        node = first_input(node)
        yield node


def skip_while(node: Any, through: Any) -> Any:
    *_, last = walk_while(node, through)
    return last


def search(
    starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], budget: float = BUDGET
) -> Iterator[Node]:
    """`starts`, their neighbours, and so on: breadth first, and each node once."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        yield node
        for neighbour in neighbours(node) if len(found) < budget else ():
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)


def upstream(
    starts: Iterable[Node], through: Callable[[Node], Any], budget: float = BUDGET
) -> Iterator[Node]:
    """`starts`, and the operands of each node found that `through` accepts."""
    return search(starts, lambda node: node.all_input_nodes if through(node) else (), budget)


def downstream(start: Node, through: Callable[[Node], bool], depth: int) -> Iterator[Node]:
    """The users of `start`, breadth first, and theirs where `through` holds."""
    level = [start]
    for _ in range(depth):
        level = list(dict.fromkeys(user for node in level for user in node.users))
        yield from level
        level = list(filter(through, level))


def descendants(starts: Iterable[Node], within: Container[Node]) -> set[Node]:
    """`starts`, and what is computed from them without leaving `within`."""
    return set(search(starts, lambda node: (u for u in node.users if u in within), math.inf))


def past_aliases(user: Node) -> Iterable[Node]:
    """`user`, or its own users if it is an alias, through which autograd saves a value."""

    def is_alias(node: Node) -> bool:
        return calls(node, aten.alias, aten.detach)

    found = search([user], lambda node: node.users if is_alias(node) else (), math.inf)
    return itertools.filterfalse(is_alias, found) if is_alias(user) else [user]


def _is_forward(user: Node) -> bool:
    return any(not (is_backward(node) or is_size(node)) for node in past_aliases(user))


def each_user(node: Node) -> Iterator[Node]:
    """The forward nodes that need this one's elements. There may be thousands."""
    return filter(_is_forward, node.users)


def users(node: Node) -> list[Node]:
    return list(each_user(node))


def follow_single_user(node: Node, through: Callable[[Node], bool]) -> list[Node]:
    """`node`, its only user, that one's only user, and so on while `through` accepts them."""
    chain = [node]
    while True:
        following = list(itertools.islice(each_user(chain[-1]), 2))
        if len(following) != 1 or not through(following[0]):
            return chain
        chain.append(following[0])


def readers(tensor: Node, through: Callable[[Node], bool]) -> Iterator[Node]:
    """The users of `tensor`. In the place of one that `through` accepts come its own."""
    for user in each_user(tensor):
        yield from readers(user, through) if through(user) else [user]
