"""From a checkpoint to a transformers model whose modules declare the formats of their weights."""

from __future__ import annotations

import os
from typing import Any

from ntcompile.dependencies import require_module
from ntcompile.heap import seldom_collected


def from_pretrained(
    pretrained_model_name_or_path: str | os.PathLike[str], *model_args: Any, **kwargs: Any
) -> Any:
    """transformers' `from_pretrained` of the class that the config names.

    Quantised weights stay packed, and need no library of their own. An adapter's folder gives its
    base model with the adapter. What cannot be loaded whole raises a `ValueError` that names it.
    """
    require_module("transformers", extra="models")
    with seldom_collected():
        from ntcompile.loading import api

    return api.from_pretrained(os.fspath(pretrained_model_name_or_path), model_args, kwargs)
