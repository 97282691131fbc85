"""The MTP head of Qwen3.5 and Qwen3-Next, whose `mtp.*` tensors transformers drops."""

from __future__ import annotations

import collections
import copy
import re
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import MtpLayer

from ntcompile._compat.heads import Holder
from ntcompile.heads.mtp import MtpHead, place_of_head
from ntcompile.heads.weights import Weights

PREFIX = "mtp."
_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
# The parts of transformers' layer, and their names in a checkpoint.
_STORED_AS = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def is_qwen(model: Any) -> bool:
    return model.config.get_text_config(decoder=True).model_type in _FAMILIES


def _planned_head(model: Any) -> MtpHead:
    config, decoder = copy.deepcopy(model.config.get_text_config(decoder=True)), model.get_decoder()
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    with torch.device("meta"):
        return MtpHead(MtpLayer(config, type(decoder.layers[-1]), type(decoder.norm), 0))


def _places(head: MtpHead, splits_experts: bool) -> dict[str, Tensor]:
    """Views of the head's weights, by their names in a checkpoint."""
    places = {}
    for own, weight in head.layer.state_dict().items():
        part, _, rest = own.partition(".")
        name = f"{PREFIX}{_STORED_AS[part]}.{rest}"
        owner, _, stack = name.rpartition(".")
        if not (splits_experts and stack in _STACKS):
            places[name] = weight
            continue
        for index, expert in enumerate(weight):
            for projection, rows in zip(_STACKS[stack], expert.chunk(len(_STACKS[stack]))):
                places[f"{owner}.{index}.{projection}.weight"] = rows
    return places


def stored_shapes(model: Any, splits_experts: bool = False) -> dict[str, torch.Size]:
    """Of the tensors that a checkpoint of this model would hold for its head."""
    return {
        name: each.shape for name, each in _places(_planned_head(model), splits_experts).items()
    }


class KeptHead(Holder):
    """A model's attribute `mtp`. It moves with the model, and is saved as the checkpoint had it.

    It holds no head if that could not be loaded, and `fault` then says why.
    """

    def __init__(self, model: Any, weights: Weights) -> None:
        super().__init__()
        stored, (device, dtype) = weights.stored, place_of_head(model)
        head = _planned_head(model).to(dtype).to_empty(device=device)
        self.splits_experts = any(re.search(r"\.experts\.\d", name) for name in stored)
        self.plain, self.fault = frozenset[str](), ""
        try:
            weights.fill(places := _places(head, self.splits_experts))
        except ValueError as error:
            self.fault = str(error)
        else:
            self.hold(head)
            self.plain = frozenset(n for n, place in places.items() if weights.is_plain(n, place))
        # Quantised tensors and further layers stay on the host, only to be saved again. In a plain
        # dict, the engine would take them for the model's.
        self.others = collections.UserDict({n: t for n, t in stored.items() if n not in self.plain})

    def tensors(self) -> dict[str, Tensor]:
        places = {} if self.held is None else _places(self.held, self.splits_experts)
        found = {name: places[name] for name in sorted(self.plain)} | self.others.data
        return {name.removeprefix(PREFIX): tensor for name, tensor in found.items()}
