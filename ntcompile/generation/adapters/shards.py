"""Serve a model that transformers has sharded for tensor parallelism.

Its weights are DTensors, which each module swaps for local tensors as it runs. The steps run twins
of those modules instead, which hold this rank's shards and call the engine's collectives. So the
compiler sees plain tensors, as in any other model.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin

from ntcompile._compat import tensor_parallel as compat
from ntcompile._compat.modules import tensor_tables_of
from ntcompile._compat.tensor_parallel import Role
from ntcompile.errors import require_support
from ntcompile.generation import ranks
from ntcompile.generation.adapters.state import modules_of, parameters_of
from ntcompile.generation.adapters.twins import with_twins

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
# A rank may have these to itself.
_HOSTS_OWN = {
    "streamer",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "max_time",
    "stop_strings",
    "tokenizer",
}


class _Shard(nn.Module):
    """It comes before the module's own class."""

    shard_rank: int
    shard_count: int

    def share_of(self, size: int) -> int:
        """The last ranks may have less."""
        return -(-size // self.shard_count)

    def summed(self, part: Tensor, site: str) -> Tensor:
        ranks.all_reduce_(part, site)
        return part


class _Gathers(_Shard):
    whole_width: int

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        part = super().forward(*args, **kwargs)
        if missing := self.share_of(self.whole_width) - part.shape[-1]:
            part = F.pad(part, (0, missing))
        parts = ranks.all_gather(part, self.shard_count, "columns")
        return parts.movedim(0, -2).flatten(-2)[..., : self.whole_width].contiguous()


class _Sums(_Shard):
    site: str

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.summed(super().forward(*args, **kwargs), self.site)


class _SumsOfWhole(_Sums):
    def forward(self, x: Tensor) -> Tensor:
        share = self.share_of(x.shape[-1])
        return super().forward(x[..., share * self.shard_rank : share * (self.shard_rank + 1)])


class _Vocabulary(_Shard):
    num_embeddings: int
    weight: Tensor

    def forward(self, tokens: Tensor) -> Tensor:
        own = tokens - self.share_of(self.num_embeddings) * self.shard_rank
        is_own = (own >= 0) & (own < self.weight.shape[0])
        vectors = super().forward(own.where(is_own, 0))
        return self.summed(vectors.where(is_own[..., None], 0), "an embedding")


_SHARDS = {
    Role.GATHERS: _Gathers,
    Role.SUMS: _Sums,
    Role.ROWS: _Sums,
    Role.ROWS_OF_WHOLE: _SumsOfWhole,
    Role.VOCABULARY: _Vocabulary,
}


@functools.cache
def _combined(shard: type, kind: type) -> type:
    return type(kind.__name__, (shard, kind), {"__module__": kind.__module__})


def _localise(shards: dict[int, nn.Parameter], twin: Any) -> None:
    """Tied weights stay tied, through `shards`."""
    compat.remove_gradient_hooks(twin)
    if not compat.has_style(twin) or (style := compat.style_of(twin)).role is None:
        return
    own, (weights, _) = vars(twin), tensor_tables_of(vars(twin))
    del own["forward"]
    for name, weight in weights.items():
        if compat.is_dtensor(weight):
            weights[name] = shards.setdefault(id(weight), compat.local_shard(weight))
    if style.role is Role.LOCAL:
        return
    twin.__class__ = _combined(_SHARDS[style.role], twin.__class__)
    own.update(shard_rank=style.group.rank(), shard_count=style.group.size(), site=style.name)
    if style.role in (Role.ROWS, Role.ROWS_OF_WHOLE) and twin.shard_rank and "bias" in weights:
        weights["bias"] = None  # Rank zero's product adds it for all.
    if isinstance(twin, nn.Embedding):
        own.update(padding_idx=None, whole_width=twin.embedding_dim)
    elif style.role is Role.GATHERS:
        own["whole_width"] = twin.out_features


def _sharded_modules(model: Any) -> list[nn.Module]:
    if not (dist.is_available() and dist.is_initialized() and isinstance(model, nn.Module)):
        return []
    return list(filter(compat.has_style, modules_of(model)))


def is_sharded(model: Any) -> bool:
    return bool(_sharded_modules(model))


def localised(model: Any) -> Any:
    """The model as this rank's steps run it. One that is not sharded stays as it is."""
    if not (sharded := _sharded_modules(model)):
        return model
    hooked = filter(compat.has_gradient_hooks, modules_of(model))
    return with_twins(model, [*sharded, *hooked], functools.partial(_localise, {}))


def require_known_shards(model: Any) -> bool:
    """Tells whether it `is_sharded`."""
    for style in (styles := list(map(compat.style_of, _sharded_modules(model)))):
        require_support(style.role, f"the model is sharded by {style.name}, in a way of its own")
        require_support(ranks.includes(style.group), "the model is sharded over other ranks")
    if styles:
        has_dtensors = any(map(compat.is_dtensor, parameters_of(modules_of(localised(model)))))
        require_support(not has_dtensors, "the model has DTensors beside its tensor parallelism")
    return bool(styles)


def _summary(value: Any) -> Any:
    """It is equal on two ranks if the values are. Of other objects, only the class counts."""
    if isinstance(value, Tensor):
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return value.shape, _summary(flat.view(torch.uint8).numpy())
    if isinstance(value, np.ndarray):
        return hashlib.blake2b(value.tobytes(), digest_size=16).digest()
    if isinstance(value, GenerationConfig):
        return _summary(vars(value))
    if isinstance(value, dict):
        return {k: _summary(v) for k, v in value.items() if v is not None and k not in _HOSTS_OWN}
    if isinstance(value, (list, tuple)):
        is_text = set(map(type, value)) == {int}
        return _summary(np.array(value)) if is_text else list(map(_summary, value))
    return repr(value) if isinstance(value, (int, float, str)) else type(value).__name__


@contextlib.contextmanager
def on_every_rank(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Around a call of `generate`."""
    if not (sharded := _sharded_modules(model)):
        with ranks.alone():
            yield
        return
    group, device = compat.style_of(sharded[0]).group, next(model.parameters()).device
    with ranks.working_with(group, device):
        ranks.require_same(_summary(dict(zip(_POSITIONAL, args)) | kwargs))
        yield
