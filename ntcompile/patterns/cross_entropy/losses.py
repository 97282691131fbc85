"""The calls that make a cross-entropy of logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.fx import Node

from ntcompile.fx.nodes import argument, shape, value
from ntcompile.fx.rule import require
from ntcompile.fx.scalars import constant
from ntcompile.fx.sizes import unify
from ntcompile.patterns.cross_entropy.logits import Logits, read_logits
from ntcompile.patterns.cross_entropy.spellings import GATHER, input_of, spells

LOSSES = (F.cross_entropy, F.nll_loss, *GATHER)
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


def _gathered(node: Node, logits: Logits) -> Loss:
    labels, dim = argument(node, 2, "index"), argument(node, 1, "dim")
    require(logits.has_classes_in(dim), "its classes are not the product's columns")
    sizes = shape(input_of(node))
    sizes[dim] = 1
    require(unify(shape(labels), sizes), "it does not gather one class of each row")
    require(not node.kwargs.get("sparse_grad"), "its gradient is sparse")
    return Loss(logits, labels, is_negated=True)


def _called(node: Node, logits: Logits) -> Loss:
    given: dict[str, Any] = _DEFAULTS | dict(zip(_DEFAULTS, node.args)) | dict(node.kwargs)
    class_dim = min(1, value(input_of(node)).ndim - 1)
    require(logits.has_classes_in(class_dim), "its classes are not the product's columns")
    require(given["weight"] is None, "its classes have weights")
    require(given["size_average"] is given["reduce"] is None, "it has a deprecated argument")
    ignore_index, smoothing = constant(given["ignore_index"]), constant(given["label_smoothing"])
    require(None not in (ignore_index, smoothing), "its smoothing or its `ignore_index` may change")
    assert ignore_index is not None and smoothing is not None
    require(abs(ignore_index) < 2**31, "its `ignore_index` exceeds 2^31")
    require(0 <= smoothing <= 1, "its smoothing is no share")
    return Loss(logits, given["target"], given["reduction"], int(ignore_index), smoothing)


def read_loss(node: Node) -> Loss | None:
    if not spells(node, *LOSSES) or (logits := read_logits(input_of(node))) is None:
        return None
    if spells(node, *GATHER) and not logits.is_normalised:
        return None
    require(logits.obstacle is None, logits.obstacle or "")
    require(logits.is_normalised or spells(node, F.cross_entropy), "it has no log-softmax")
    return (_gathered if spells(node, *GATHER) else _called)(node, logits)
