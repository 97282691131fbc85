"""A tiny model of any transformers family, with every kind of layer that the full one has."""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ntcompile.dependencies import require_module
from ntcompile.tools.survey.configs import WIDTH, Shape, shrunk

CAUSAL, VISION, SEQ2SEQ, SPEECH = "CausalLM", "ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq"
_MAPPINGS = {
    CAUSAL: "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    VISION: "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    SEQ2SEQ: "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    SPEECH: "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
}
TASKS = tuple(_MAPPINGS)
# These families join any two others, and so have no default config.
_PAIRS = {
    "encoder-decoder": ("bert", "bert"),
    "speech-encoder-decoder": ("wav2vec2", "mbart"),
    "vision-encoder-decoder": ("vit", "trocr"),
}
_DEPTHS = (2, 4, 6)
_MAX_PARAMETERS = 30_000_000


def families_of(task: str) -> list[str]:
    """The model types that `AutoModelFor<task>` builds."""
    auto = require_module("transformers", extra="models").models.auto.modeling_auto
    return sorted(getattr(auto, _MAPPINGS[task]))


def kinds_of_layer(model: torch.nn.Module) -> set[tuple[str, str, Any]]:
    """Each class of module, with each of its parts, switches and modes that occurs."""
    kinds = set()
    for module in model.modules():
        parts = ((name.strip(string.digits), part) for name, part in module.named_children())
        own = (item for item in vars(module).items() if not item[0].startswith("_"))
        for name, value in (*own, *parts):
            kind = value if isinstance(value, (bool, str)) else type(value).__name__
            kinds.add((type(module).__name__, name, kind))
    return kinds


def randomise(model: Any) -> Any:
    """Default weights hide a dropped norm weight or a wrong rotation."""
    with torch.no_grad():
        for weight in filter(torch.is_floating_point, model.parameters()):
            if weight.ndim > 1:
                weight.normal_(std=WIDTH**-0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.3)
    return model


def _config(family: str, task: str, shape: Shape) -> Any:
    transformers = require_module("transformers", extra="models")
    if family in _PAIRS:
        halves = (_config(half, SEQ2SEQ, shape) for half in _PAIRS[family])
        return transformers.CONFIG_MAPPING[family].from_encoder_decoder_configs(*halves)
    config = shrunk(transformers.AutoConfig.for_model(family), shape)
    if task == CAUSAL and hasattr(config, "is_decoder"):
        config.is_decoder = True
    return config


def candidates(family: str, task: str = CAUSAL) -> Iterator[Callable[[], Any]]:
    """Functions that each try to build the family in another way."""
    auto = getattr(require_module("transformers", extra="models"), f"AutoModelFor{task}")

    @functools.cache
    def outline(shape: Shape) -> Any:
        with torch.device("meta"):
            return auto.from_config(_config(family, task, shape))

    def build(shape: Shape) -> Any:
        if (size := outline(shape).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        full = outline(shape._replace(depth=None))
        if lost := kinds_of_layer(full) - kinds_of_layer(outline(shape)):
            raise ValueError("it has no {}.{} that is {}".format(*min(lost, key=str)))
        torch.manual_seed(0)
        return randomise(auto.from_config(_config(family, task, shape))).eval()

    for choices in itertools.product((False, True), _DEPTHS, (True, False)):
        yield functools.partial(build, Shape(*choices))
