"""What the generation engine asks of a head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import Cache, DynamicCache


class DraftHead(nn.Module):
    """From the features of one token and the token after it, a head predicts the one after that.

    The target is the model whose tokens are drafted. It is an argument, so that a head can use its
    embedding, output layer and RoPE without holding them. `features`, `forward`, `logits` and
    `tokens` trace as one graph.
    """

    # The entries of the target's `hidden_states` that it reads. The last is after the final norm.
    # They may depend on the target, and are known once `require_target` has accepted it.
    taps: tuple[int, ...]

    def require_target(self, target: Any) -> None:
        """Raise a `ValueError` that names the mismatch, if the head was made for another model."""
        raise NotImplementedError

    def new_cache(self) -> DynamicCache:
        """Its layers keep every token. A head that has a window narrows the mask itself."""
        return DynamicCache()

    def features(self, tapped: Sequence[Tensor]) -> Tensor:
        """[rows, tokens, width], from the target's states at `taps`."""
        raise NotImplementedError

    def forward(
        self,
        target: Any,
        tokens: Tensor,
        features: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: Cache,
    ) -> Tensor:
        """The features of `tokens`, given those of the token before each.

        `tokens` and their `positions` are [rows, n]. `mask` is [rows, 1, n, keys], and true where a
        key is visible. Only the cache's `update` is called, which must give the keys in text order.
        """
        raise NotImplementedError

    def logits(self, target: Any, features: Tensor) -> Tensor:
        """[rows, draft vocabulary], from one result of `forward` for each row."""
        raise NotImplementedError

    def tokens(self, choices: Tensor) -> Tensor:
        """The target's ids of indices into the logits."""
        return choices


def window_of(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return config.sliding_window if kinds and kinds[layer] == "sliding_attention" else None


def within_window(mask: Tensor, window: int | None) -> Tensor:
    """Only the last `window` of the keys that each query sees."""
    if window is None:
        return mask
    return mask & (mask.cumsum(-1) > mask.sum(-1, keepdim=True) - window)


def require_same(what: str, expected: object, found: object) -> None:
    if expected != found:
        raise ValueError(
            f"the head was made for a model whose {what} is {expected}, but this model's is {found}"
        )
