"""The function that is compiled: some tokens through the model, on buffers that never move."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import StaticLayer

from ntcompile._compat.dynamo import check
from ntcompile._compat.transformers import CACHE, cache_parameter
from ntcompile.generation.handover import require, unknown_inputs


@dataclasses.dataclass(frozen=True)
class Interface:
    """How a model is called, and what it caches."""

    cache_parameter: str
    takes_positions: bool
    takes_logits_to_keep: bool
    vocabulary: int
    # The heads, the head size and the dtype of each layer's keys, then its values.
    entries: tuple[tuple[int, int, torch.dtype], ...]


def probe(model: Any) -> Interface:
    """Run a few tokens in eager as transformers would, and see that `forward` can do the same."""
    parameters = inspect.signature(model.forward).parameters
    name, cache = cache_parameter(model), DynamicCache(config=model.config)
    ids = torch.arange(3, device=model.device)[None]
    for start, end in ((0, 2), (2, 3)):
        given = {"attention_mask": torch.ones_like(ids[:, :end]), "use_cache": True, CACHE: cache}
        expected = {"input_ids": ids[:, start:end], "attention_mask": given["attention_mask"]}
        if "position_ids" in parameters:
            given["position_ids"], expected["position_ids"] = ids[:, :end], ids[:, start:end]
        given |= {"next_sequence_length": end - start, "is_first_iteration": not start}
        try:
            inputs = model.prepare_inputs_for_generation(ids[:, :end], **given)
        except (TypeError, KeyError, AttributeError):  # It wants arguments that only it knows.
            inputs = {}
        is_usual = not unknown_inputs(inputs, "input_ids", name) and all(
            isinstance(inputs.get(key), Tensor) and torch.equal(inputs[key], tensor)
            for key, tensor in expected.items()
        )
        require(is_usual, "the model prepares each step in its own way")
        logits = model(**inputs, return_dict=True).logits

    layers = [layer for layer in cache.layers if layer.is_initialized]
    tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    is_usual = bool(layers) and layers == cache.layers[: len(layers)]
    is_usual &= all(tensor.ndim == 4 and len(tensor) == 1 for tensor in tensors)
    require(is_usual and cache.get_seq_length() == 3, "the model fills its cache in its own way")
    return Interface(
        name,
        takes_positions="position_ids" in parameters,
        takes_logits_to_keep="logits_to_keep" in parameters,
        vocabulary=logits.shape[-1],
        entries=tuple((tensor.shape[1], tensor.shape[3], tensor.dtype) for tensor in tensors),
    )


class _Layer(StaticLayer):
    """A slot for every token, also under a sliding window, which the mask alone then applies.

    So nothing rolls and no Python number counts, and one CUDA graph serves every step.
    """

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor, slots: Tensor) -> None:
        self.keys, self.values, self.cumulative_length, self.slots = keys, values, length, slots
        self.batch_size, _, self.max_cache_len, _ = keys.shape
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        # Under autocast the two may differ in type, and a dynamic cache then widens the values.
        self.keys.index_copy_(2, self.slots, keys.to(self.keys.dtype))
        self.values.index_copy_(2, self.slots, values.to(self.values.dtype))
        return self.keys, self.values


def forward(model: Any, interface: Interface, buffers: Any, offsets: Tensor) -> Tensor:
    """Cache the tokens at `offsets` past the cached ones, and give the last real one's logits."""
    batch, capacity = buffers.tokens.shape
    for tensor, dim in (
        (buffers.visible, 1),
        (buffers.positions, 1),
        *((t, 2) for t in buffers.kv),
    ):
        check(tensor.shape[0] == batch)
        check(tensor.shape[dim] == capacity)
    length, slots = buffers.length, buffers.length + offsets
    pairs = zip(buffers.kv[::2], buffers.kv[1::2])
    inputs = {
        "input_ids": buffers.tokens[:, slots],
        "attention_mask": buffers.visible,
        interface.cache_parameter: Cache(layers=[_Layer(*pair, length, slots) for pair in pairs]),
    }
    if interface.takes_positions:
        inputs["position_ids"] = buffers.positions[:, slots]
    is_step = len(offsets) == 1
    if interface.takes_logits_to_keep and not is_step:
        inputs["logits_to_keep"] = buffers.last
    logits = model(**inputs, use_cache=True, return_dict=True).logits
    length.add_(1 if is_step else buffers.last[0] + 1)
    return (logits if is_step or interface.takes_logits_to_keep else logits[:, buffers.last])[:, 0]
