"""The calls that make a cross-entropy of logits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.fx import Node

from ntcompile.fx.editing import Editor
from ntcompile.fx.nodes import argument, aten, is_index, is_tensor, shape, value
from ntcompile.fx.rule import Decline, Stage, require, rule
from ntcompile.fx.scalars import constant
from ntcompile.fx.search import downstream
from ntcompile.fx.sizes import known, unify
from ntcompile.patterns.cross_entropy import spellings
from ntcompile.patterns.cross_entropy.logits import Logits, read_logits
from ntcompile.patterns.cross_entropy.spellings import input_of, name_of, spells

_PICKS = (*spellings.GATHER, *spellings.TAKE_ALONG_DIM, operator.getitem)
LOSSES = (F.cross_entropy, F.nll_loss, *_PICKS)
NORMALISERS = (*spellings.LOG_SOFTMAX, *spellings.SOFTMAX, *spellings.LOGSUMEXP)
# How far after one of those a loss is looked for.
_NEARBY = 5
_DEFAULTS = {
    "input": None,
    "target": None,
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}


class Loss(NamedTuple):
    logits: Logits
    labels: Node
    reduction: str = "none"
    ignore_index: int | None = None
    smoothing: float = 0.0
    # The labels' log-probabilities are their losses with the other sign.
    is_negated: bool = False
    # The index of each loss's row, if the rows are not simply taken in order.
    rows: tuple[Any, ...] | None = None
    # The classes that the labels stand for, given their number, if some labels wrap around.
    wrap: Callable[[Editor, Node, Any], Node] | None = None


def _from_the_end(edit: Editor, labels: Node, classes: Any) -> Node:
    wrapped = edit.call(aten.add.Tensor, labels, classes)
    return edit.call(aten.where.self, edit.call(aten.lt.Scalar, labels, 0), wrapped, labels)


def _modulo(edit: Editor, labels: Node, classes: Any) -> Node:
    return edit.call(aten.remainder.Scalar, labels, classes)


def _index_of(node: Node) -> list[Any]:
    return list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]


def _is_integers(part: Any) -> bool:
    if is_tensor(part):
        return is_index(part)
    items = part if isinstance(part, (list, range)) else [part]
    return all(type(item) is int for item in items)


def _indexed(node: Node, logits: Logits) -> Loss:
    """`log_probabilities[arange(rows), labels]`. The matmul's input can take any index of rows."""
    index, sizes = _index_of(node), shape(input_of(node))
    reason = "its index does not pick one class of each row"
    require(len(index) == len(sizes) and all(map(_is_integers, index)), reason)
    labels, _ = index.pop(logits.class_dim), sizes.pop(logits.class_dim)
    picks, rows = value(node).numel(), math.prod(sizes)
    require(is_tensor(labels) and (known(picks <= rows) or unify([picks], [rows])), reason)
    return Loss(logits, labels, is_negated=True, rows=tuple(index), wrap=_from_the_end)


def _gathered(node: Node, logits: Logits) -> Loss:
    if spells(node, *spellings.GATHER):
        labels, dim, wrap = argument(node, 2, "index"), argument(node, 1, "dim"), None
    else:
        labels, dim, wrap = argument(node, 1, "indices"), argument(node, 2, "dim"), _modulo
    require(logits.has_classes_in(dim), "its classes are not the matmul's columns")
    sizes = shape(input_of(node))
    sizes[logits.class_dim] = 1
    require(unify(shape(labels), sizes), "it does not gather one class of each row")
    require(not node.kwargs.get("sparse_grad"), "its gradient is sparse")
    return Loss(logits, labels, is_negated=True, wrap=wrap)


def _called(node: Node, logits: Logits) -> Loss:
    given: dict[str, Any] = _DEFAULTS | dict(zip(_DEFAULTS, node.args)) | dict(node.kwargs)
    class_dim = min(1, value(input_of(node)).ndim - 1)
    require(logits.has_classes_in(class_dim), "its classes are not the matmul's columns")
    require(given["weight"] is None, "its classes have weights")
    require(given["size_average"] is given["reduce"] is None, "it has a deprecated argument")
    ignore_index, smoothing = constant(given["ignore_index"]), constant(given["label_smoothing"])
    require(None not in (ignore_index, smoothing), "its smoothing or its `ignore_index` may change")
    assert ignore_index is not None and smoothing is not None
    require(abs(ignore_index) < 2**31, "its `ignore_index` exceeds 2^31")
    require(0 <= smoothing <= 1, "its smoothing is no share")
    return Loss(logits, given["target"], given["reduction"], int(ignore_index), smoothing)


def _takes_labels(node: Node) -> bool:
    if not spells(node, operator.getitem):
        return spells(node, *LOSSES)
    return any(is_tensor(part) and _is_integers(part) for part in _index_of(node))


def _logits_of(node: Node) -> Logits | None:
    """Those that `node` takes a loss of."""
    logits = read_logits(input_of(node)) if _takes_labels(node) else None
    return logits if logits and (logits.is_normalised or not spells(node, *_PICKS)) else None


def read_loss(node: Node) -> Loss | None:
    if (logits := _logits_of(node)) is None:
        return None
    require(logits.obstacle is None, logits.obstacle or "")
    require(logits.is_normalised or spells(node, F.cross_entropy), "it has no log-softmax")
    if spells(node, operator.getitem):
        return _indexed(node, logits)
    return (_gathered if spells(node, *_PICKS) else _called)(node, logits)


@rule("linear_cross_entropy", Stage.PRESERVE, *NORMALISERS)
def decline_other_spellings(normaliser: Node) -> None:
    """Log-probabilities of a matmul that are picked or summed, and that `read_loss` never sees."""
    if read_logits(input_of(normaliser)) is None:
        return
    following = list(downstream(normaliser, is_tensor, _NEARBY))
    takes_no_log = spells(normaliser, *spellings.SOFTMAX) and not any(
        spells(node, *spellings.LOG) for node in following
    )
    is_loss = any(_takes_labels(node) or spells(node, *spellings.SUMS) for node in following)
    if takes_no_log or not is_loss or any(map(_logits_of, following)):
        return
    if not spells(normaliser, *spellings.LOG_SOFTMAX):
        raise Decline(f"it is spelled with `{name_of(normaliser)}`; write it with `log_softmax`")
    raise Decline("its labels are not picked by `nll_loss`, `gather` or an index")
