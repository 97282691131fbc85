"""Read the dropout of attention weights, and draw the random words that stand for it.

Reentrant checkpointing runs a block without gradients and then with them. Those are two graphs,
which must draw the same mask, though an attention may be fused in only one of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ntcompile._compat import inductor
from ntcompile._compat.fx import faking
from ntcompile.fx.algebra import close, either_order, scaled
from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import argument, aten, calls, is_tensor, operands, shape, value
from ntcompile.fx.rule import Match, Stage, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import first_input, skip_while, users
from ntcompile.fx.sizes import equal
from ntcompile.fx.views import is_cast
from ntcompile.ops.attention.dropout import WORD_RANGE, mixed, mixed_again, threshold
from ntcompile.ops.devices import runs_on
from ntcompile.patterns.attention.scores import is_softmax


class Dropout(NamedTuple):
    """`result` is `(rand > rate) * weights / (1 - rate)`, and `kept` is that comparison."""

    result: Node
    kept: Node
    rate: float

    @property
    def draws(self) -> Node:
        return first_input(self.kept)

    def undone(self, grad: Any) -> Node | None:
        """The gradient of `result`, if `grad` is that of the weights."""
        for inner, factors in either_order(grad, aten.mul):
            if not is_tensor(factors):
                continue
            factor, flags = scaled(factors)
            is_same = skip_while(flags, is_cast) is self.kept and equal(shape(inner), shape(flags))
            if is_same and close(factor * (1 - self.rate), 1):
                return inner  # type: ignore[no-any-return]
        return None


def _rate_of(kept: Node) -> float | None:
    """That of `rand > rate`, if nothing else reads the random numbers."""
    draws = first_input(kept)
    is_private = calls(draws, aten.rand) and len(draws.users) == 1
    return constant(argument(kept, 1)) if is_private else None


def read_dropout(weights: Node) -> Dropout | None:
    masked, *others = users(weights) or [weights]
    if others or not calls(masked, aten.mul) or len(users(masked)) != 1:
        return None
    kept = next((side for side in operands(masked) if calls(side, aten.gt)), None)
    if kept is None or (rate := _rate_of(kept)) is None:
        return None
    (result,) = users(masked)
    if not equal(shape(kept), shape(weights)) or not calls(result, aten.mul):
        return None
    factor, inner = scaled(result)
    return (
        Dropout(result, kept, rate) if inner is masked and close(factor * (1 - rate), 1) else None
    )


def why_not_to_draw(rate: float) -> str | None:
    if inductor.config.fallback_random:
        return "`fallback_random` asks for eager's own dropout"
    return None if 0 < rate < 1 else f"its dropout has a rate of {rate}"


def draw(edit: Editor, sizes: Sequence[Any], device: torch.device) -> list[Node]:
    """A word for each query and one for each key, for weights of these sizes."""
    *heads, queries, keys = sizes
    like = {"dtype": torch.int32, "device": device}
    return [edit.call(aten.randint.low, *WORD_RANGE, [*heads, n], **like) for n in (queries, keys)]


def draw_instead(edit: Editor, draws: Node) -> list[Node]:
    """In the place of `rand`, since Inductor deals out its seeds in the order of the graph."""
    edit.remove(draws)
    return draw(edit.at(draws), first_input(draws), value(draws).device)


def _hashes(query_words: torch.Tensor, key_words: torch.Tensor) -> torch.Tensor:
    """The products are taken in 64 bits, because C++ assumes that none overflows."""
    words = mixed(query_words[..., None].long(), key_words[..., None, :].long()).int()
    return mixed_again(words.long()).int()


@rule("attention", Stage.PATTERN, aten.gt, fuses=False)
def match_unfused(kept: Node) -> Match | None:
    """The dropout of a softmax that no attention took in  ->  the mask that one would draw"""
    rate = _rate_of(kept)
    if rate is None or why_not_to_draw(rate) or value(kept).ndim < 2:
        return None
    factors = (side for user in users(kept) if calls(user, aten.mul) for side in operands(user))
    if not (any(map(is_softmax, factors)) and runs_on(value(kept).device)):
        return None

    def rewrite(edit: Editor) -> None:
        words = draw_instead(edit, first_input(kept))
        with faking(value(kept)):
            hashing = inductor.trace(_hashes, list(map(value, words))).graph
        edit.replace(kept, edit.call(aten.ge.Scalar, edit.inline(hashing, words), threshold(rate)))

    return Match(root=kept, rewrite=rewrite)
