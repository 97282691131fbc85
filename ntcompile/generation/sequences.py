"""The sequences of one request on the device, and the steps that extend them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ntcompile._compat import dynamo
from ntcompile._compat.transformers import decoding
from ntcompile.generation.buffers import capacity_for
from ntcompile.generation.choice import Chooser
from ntcompile.generation.engine import Engine
from ntcompile.generation.handover import HandOver, position_limit
from ntcompile.generation.request import Request

# Room for this many new tokens is made at first. Most requests end long before their limit.
_FIRST_ROOM = 1024
_CHUNK = 4096


def _padded(count: int) -> int:
    """Chunks of a few lengths share their plans and their CUDA graphs."""
    multiple = 1 if count == 1 else 16 if count <= 64 else 64
    return -(-count // multiple) * multiple


class Sequences:
    """`length` counts the tokens whose choice has been launched. All but the last are cached."""

    def __init__(self, model: Any, engine: Engine, request: Request, chooser: Chooser) -> None:
        self.model, self.engine, self.request, self.chooser = model, engine, request, chooser
        self.batch, self.length = request.prompt.shape
        self._replay: Callable[[], None] | None = None
        self._make_room(self.length + _FIRST_ROOM)

    def _make_room(self, length: int) -> None:
        capacity = capacity_for(min(length, self.request.max_length))
        self.buffers = self.engine.buffers(self.batch, min(capacity, position_limit(self.model)))

    def prefill(self) -> None:
        """Both functions are compiled here, while the request can still be handed over."""
        try:
            if not self.engine.has_compiled_a_step(self.batch):
                self.buffers.load(self.request.prompt[:, :1], None, None, [], 0)
                with decoding(self.model):
                    self.engine.run(self.model, self.buffers, 1, None)
            self._read_prompt()
        except dynamo.RecompileLimitHit as error:
            raise HandOver("the model has changed more often than Dynamo recompiles") from error
        except dynamo.CompileError as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            raise HandOver(f"the model does not compile as one graph: {cause}") from error
        self.length += 1

    def _read_prompt(self) -> None:
        request, buffers, start = self.request, self.buffers, self.request.cached_length
        layers = request.cache.layers[: len(buffers.kv) // 2] if start else []
        kv = [tensor[:, :, :start] for layer in layers for tensor in (layer.keys, layer.values)]
        inputs = (request.model_kwargs.get(name) for name in ("attention_mask", "position_ids"))
        buffers.load(request.prompt, *inputs, kv, start)  # type: ignore[call-arg, arg-type]
        self.chooser.reach(self.length)
        while start < self.length:
            count = min(self.length - start, request.config.prefill_chunk_size or _CHUNK)
            buffers.last.fill_(count - 1)
            padded = min(_padded(count), buffers.capacity - start)
            start += count
            self.engine.run(
                self.model, buffers, padded, self.chooser if start == self.length else None
            )

    def step(self) -> None:
        if self.length == self.buffers.capacity:
            self._grow()
        self.chooser.reach(self.length)
        if self._replay is None:
            self._replay = self.engine.run(self.model, self.buffers, 1, self.chooser)
        else:
            self._replay()
        self.length += 1

    def _grow(self) -> None:
        old, cached = self.buffers, self.length - 1
        kv = [tensor[:, :, :cached].clone() for tensor in old.kv]
        self._replay = None
        self._make_room(self.length + 1)
        self.buffers.load(old.tokens, old.visible, old.positions, kv, cached)

    def tokens(self, length: int) -> Tensor:
        return self.buffers.tokens[:, :length].to(self.request.prompt.device, copy=True)

    def fill_cache(self, length: int) -> None:
        """Leave the request's cache as transformers would, once `length` tokens are chosen."""
        new = [tensor[:, :, self.request.cached_length : length - 1] for tensor in self.buffers.kv]
        for layer, pair in enumerate(zip(new[::2], new[1::2])):
            self.request.cache.update(*pair, layer)
