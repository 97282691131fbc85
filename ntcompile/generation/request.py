"""A request, as transformers has prepared it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from torch import Tensor

from ntcompile._compat.transformers import CACHE


@dataclasses.dataclass
class Request:
    prompt: Tensor
    config: Any
    processors: Any
    criteria: Any
    model_kwargs: dict[str, Any]

    @property
    def cache(self) -> Any:
        """The user's, or the empty one that transformers would fill and return."""
        return self.model_kwargs.get(CACHE)

    @functools.cached_property
    def cached_length(self) -> int:
        return int(self.cache.get_seq_length())

    @property
    def max_length(self) -> int:
        return self.criteria.max_length

    @property
    def keeps_scores(self) -> bool:
        config = self.config
        return bool(
            config.return_dict_in_generate and (config.output_scores or config.output_logits)
        )
