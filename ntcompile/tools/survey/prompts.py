"""Inputs for a tiny model, in the layouts that transformers' processors give.

Each batch has two rows, of which the first is padded. A family takes only some of the layouts.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ntcompile.tools.survey.configs import FIRST_SPECIAL, IMAGE_SIZE, PATCH, WIDTH

Inputs = dict[str, Tensor]

_ROWS, _LENGTH, _PADDING = 2, 16, 4
_SIDE, _PIXELS = IMAGE_SIZE // PATCH, 3 * PATCH**2


def _takes(function: Any, inputs: dict[str, Any]) -> Inputs:
    names = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in names}


def _mask(length: int, padding: int) -> Tensor:
    return (torch.arange(length) < torch.tensor([[length - padding], [length]])).long()


def text(is_left: bool = True, length: int = _LENGTH) -> Inputs:
    """It is longer than any window. No token comes twice, or a top-k over keys would tie."""
    draws = torch.Generator().manual_seed(0)
    ids = 3 + torch.rand(_ROWS, FIRST_SPECIAL - 3, generator=draws).argsort()[:, :length]
    mask = _mask(length, _PADDING)
    return {"input_ids": ids, "attention_mask": mask.flip(1) if is_left else mask}


def _marked(model: Any, prompt: Inputs, is_image: Tensor) -> Inputs:
    """Without a token that begins an image, `token_type_ids` mark what follows the prompt."""
    types = dict.fromkeys(("mm_token_type_ids", "moe_mm_token_type_ids"), is_image.long())
    types["token_type_ids"] = is_image.long() * hasattr(model.config, "boi_token_index")
    return prompt | _takes(model.forward, types)


def text_alone(model: Any) -> Iterator[Inputs]:
    """For a model that could take images too."""
    prompt = text(is_left=not model.config.is_encoder_decoder)
    yield _marked(model, prompt, torch.zeros_like(prompt["input_ids"]))


def _images() -> Iterator[Inputs]:
    """Each has a layout of the pixels, and all that a model may want to know of it."""
    grid = torch.tensor([[1, _SIDE, _SIDE]] * _ROWS)
    for patch in ((2 * _PIXELS,), (_PIXELS,), (3, PATCH, PATCH)):
        pixels = torch.randn(_ROWS * _SIDE**2, *patch)
        yield {"pixel_values": pixels, "image_grid_thw": grid, "image_merge_sizes": grid[:, 0]}
    for tiles in ((), (1,), (2,)):
        pixels = torch.randn(_ROWS, *tiles, 3, IMAGE_SIZE, IMAGE_SIZE)
        plain = dict.fromkeys(
            ("pixel_values", "pixel_values_images", "high_res_pixel_values"), pixels
        )
        yield plain | {"qformer_input_ids": text()["input_ids"]}
        yield plain | {"image_sizes": torch.full((_ROWS, 2), IMAGE_SIZE)}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(_ROWS, -1, -1)
    for merged in (1, 9):
        yield {
            "pixel_values": torch.rand(*places.shape[:2], merged * _PIXELS),
            "image_position_ids": places,
            "spatial_shapes": torch.full((_ROWS, 2), 6),
            "pixel_attention_mask": torch.ones(places.shape[:2], dtype=torch.int64),
        }


def _placeholders(model: Any, images: Inputs) -> int:
    """How many of a prompt's tokens stand for its image."""
    encoders = (getattr(part, "get_image_features", None) for part in (model.base_model, model))
    if (encode := next(filter(None, encoders), None)) is None:
        return 0
    given = _takes(encode, images | {"vision_feature_select_strategy": None})
    features = encode(**given, return_dict=True).pooler_output
    width = model.get_input_embeddings().weight.shape[1]
    return sum(part.numel() for part in features) // (_ROWS * width)


def with_images(model: Any) -> Iterator[Inputs]:
    for images in _images():
        images = _takes(model.forward, images)
        try:
            count = _placeholders(model, {name: x.to(model.device) for name, x in images.items()})
        except Exception:  # Each encoder rejects a layout in its own way.
            continue
        prompt = text(not model.config.is_encoder_decoder, _LENGTH + count)
        is_image = torch.zeros_like(prompt["input_ids"], dtype=torch.bool)
        is_image[:, 2 * _PADDING :][:, :count] = True
        if count:
            prompt["input_ids"][is_image] = getattr(model.config, "image_token_id", FIRST_SPECIAL)
        if any("pixel_values" in name for name in images):
            yield _takes(model.forward, _marked(model, prompt, is_image)) | images


def sources(model: Any) -> Iterator[Inputs]:
    """For an encoder: an image or its patches, a waveform, or a spectrogram either way round."""
    name = model.main_input_name
    for shape in (
        (3, IMAGE_SIZE, IMAGE_SIZE),
        (32, 2 + WIDTH),
        (4000,),
        (16, 32),
        (64, 16),
        (32, 160),
    ):
        source = torch.rand(_ROWS, *shape)
        for length in shape if len(shape) < 3 else ():
            yield {name: source, "attention_mask": _mask(length, length // 2)}
        yield {name: source}
