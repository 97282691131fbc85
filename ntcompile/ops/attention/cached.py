from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ntcompile.ops.attention.attention import Attention
from ntcompile.ops.base import T, operator
from ntcompile.ops.norm import normalise
from ntcompile.ops.rope import rotate


@operator("cached_attention")
@dataclass(kw_only=True)
class CachedAttention(Attention[T]):
    """One decode step: write a token to the caches `key` and `value`, then attend to them.

    `query` and `new_key` are first RMS-normalised, if they have an eps, and then rotated, if
    there are tables (`[batch or 1, 1, 1, size or size / 2]`). `position` holds one index.
    """

    mutates = ("key", "value")
    returns = "Tensor"

    new_key: T
    new_value: T
    position: T
    query_eps: float | None = None
    query_weight: T | None = None
    key_eps: float | None = None
    key_weight: T | None = None
    norm_offset: float = 0.0
    cos: T | None = None
    sin: T | None = None
    interleaved: bool = False

    def reference(self: CachedAttention[Tensor]) -> list[Tensor]:
        def prepare(x: Tensor, weight: Tensor | None, eps: float | None) -> Tensor:
            if eps is not None:
                x = normalise(x, weight, eps, self.norm_offset)
            if self.cos is not None and self.sin is not None:
                x = rotate(x, self.cos, self.sin, self.interleaved, self.interleaved)
            return x.to(self.key.dtype)

        position = self.position.reshape(1)
        self.key[:, :, position] = prepare(self.new_key, self.key_weight, self.key_eps)
        self.value[:, :, position] = self.new_value
        prepared = CachedAttention(**self.arguments())
        prepared.query = prepare(self.query, self.query_weight, self.query_eps)
        return Attention.reference(prepared)
