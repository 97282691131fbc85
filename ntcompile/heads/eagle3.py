"""EAGLE-3, with the settings and the names of tensors of the `speculators` format."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import Cache
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from ntcompile._compat.heads import choose_traceable_layers
from ntcompile.heads.base import DraftHead, require_same, window_of, within_window
from ntcompile.heads.weights import Weights

_CLASSES = {
    "llama": (llama.LlamaDecoderLayer, llama.LlamaRMSNorm, llama.LlamaRotaryEmbedding),
    "qwen3": (qwen3.Qwen3DecoderLayer, qwen3.Qwen3RMSNorm, qwen3.Qwen3RotaryEmbedding),
}
_DEFAULT_TAP_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    layers: Any
    draft_vocab_size: int = 32000
    target_hidden_size: int | None = None
    eagle_aux_hidden_state_layer_ids: Sequence[int] | None = None
    # Whether the first residual is the features after their norm.
    norm_before_residual: bool = False
    # One norm over all the tapped states, or one for each.
    norm_before_fc: bool = False
    fc_norm: bool = False
    # Whether the next step gets the features after the final norm.
    norm_output: bool = False
    # Without them, it uses the target's.
    has_embedding: bool = True
    has_lm_head: bool = True
    # What is known of the target, beside its width and vocabulary.
    target_architectures: Sequence[str] = ()
    target_depth: int | None = None

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], **others: Any) -> Eagle3Config:
        """From the contents of a config.json."""
        if not isinstance(stored := settings.get("transformer_layer_config"), dict):
            raise ValueError("the config lacks transformer_layer_config")
        layers: dict[str, Any] = {"model_type": "qwen3"} | stored
        if layers["model_type"] not in _CLASSES:
            kinds = " or ".join(_CLASSES)
            raise ValueError(f"an EAGLE-3 head has {kinds} layers, not {layers['model_type']}")
        # Of a RoPE for each type of layer, the head was trained with this one.
        if rope := (layers.get("rope_parameters") or {}).get("sliding_attention"):
            layers["rope_parameters"] = rope
        names = (field.name for field in dataclasses.fields(cls))
        given = {name: settings[name] for name in names if settings.get(name) is not None}
        return cls(transformers.AutoConfig.for_model(**layers), **given | others)

    @property
    def target_width(self) -> int:
        return self.target_hidden_size or self.layers.hidden_size


class Eagle3Head(DraftHead):
    d2t: Tensor | None

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config, layers = config, config.layers
        choose_traceable_layers(layers)
        layer_class, norm_class, _ = _CLASSES[layers.model_type]
        width, vocabulary = layers.hidden_size, config.draft_vocab_size
        self.taps = tuple(config.eagle_aux_hidden_state_layer_ids or ())
        widths = [config.target_width] * (len(self.taps) or _DEFAULT_TAP_COUNT)

        def norm(size: int) -> nn.Module:
            return norm_class(size, eps=layers.rms_norm_eps)

        self.input_norm = norm(sum(widths)) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(map(norm, widths)) if config.fc_norm else None
        self.fc = nn.Linear(sum(widths), width, bias=False)
        self.embed_tokens = nn.Embedding(layers.vocab_size, width) if config.has_embedding else None
        self.layers: Any = nn.ModuleList(
            layer_class(layers, index) for index in range(layers.num_hidden_layers)
        )
        self.windows = [window_of(layers, index) for index in range(len(self.layers))]
        self.rotary_emb = _rotary_embedding(layers)
        self.norm = norm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False) if config.has_lm_head else None
        # What to add to an index into the logits, to get the target's id.
        is_reduced = vocabulary != layers.vocab_size
        self.register_buffer("d2t", torch.zeros(vocabulary).long() if is_reduced else None)

        # The first layer attends from a token's embedding and its features, side by side.
        first = self.layers[0]
        first.hidden_norm = norm(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, nn.Linear(2 * width, outputs, layers.attention_bias))

    @classmethod
    def from_weights(
        cls, config: Eagle3Config, weights: Weights, dtype: torch.dtype, device: torch.device
    ) -> Eagle3Head:
        parts = {name.partition(".")[0] for name in weights.stored}
        is_as_wide = config.target_width == config.layers.hidden_size
        is_whole = is_as_wide and config.draft_vocab_size == config.layers.vocab_size
        config = dataclasses.replace(
            config,
            has_embedding="embed_tokens" in parts or not is_as_wide,
            has_lm_head="lm_head" in parts or not is_whole,
        )
        with torch.device("meta"):
            head = cls(config).to(dtype)
        head.to_empty(device=device)
        head.rotary_emb = _rotary_embedding(config.layers).to(device)
        weights.fill(head.state_dict())
        ids = head.tokens(torch.arange(config.draft_vocab_size, device=device))
        if ids.min() < 0 or ids.max() >= config.layers.vocab_size:
            raise ValueError("the checkpoint's d2t leads outside the target's vocabulary")
        return head.eval().requires_grad_(False)

    def require_target(self, target: Any) -> None:
        own, text = self.config, target.config.get_text_config(decoder=True)
        depth = text.num_hidden_layers
        require_same("hidden size", own.target_width, text.hidden_size)
        require_same("vocabulary size", own.layers.vocab_size, text.vocab_size)
        require_same("number of layers", own.target_depth or depth, depth)
        if not _is_one_of(target.config, own.target_architectures):
            names = " or ".join(own.target_architectures)
            raise ValueError(f"the head was made for a {names}, not a {text.model_type} model")
        taps = tuple(own.eagle_aux_hidden_state_layer_ids or (2, depth // 2, depth - 3))
        if min(taps) < 0 or max(taps) > depth:
            raise ValueError(
                f"the head reads the inputs of layers {list(taps)}, "
                f"but this model has {depth} layers"
            )
        if (device := self.fc.weight.device) != target.device:
            raise ValueError(f"the head is on {device}, but the model is on {target.device}")
        self.taps = taps

    def features(self, tapped: Sequence[Tensor]) -> Tensor:
        tapped = [state.to(self.fc.weight.dtype) for state in tapped]
        if self.fc_norm is not None:
            tapped = [norm(state) for norm, state in zip(self.fc_norm, tapped)]
        joined = torch.cat(tapped, -1)
        return self.fc(joined if self.input_norm is None else self.input_norm(joined))

    def forward(
        self,
        target: Any,
        tokens: Tensor,
        features: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: Cache,
    ) -> Tensor:
        embed = target.get_input_embeddings() if self.embed_tokens is None else self.embed_tokens
        rotation = self.rotary_emb(features, positions)
        masks = [within_window(mask, window) for window in self.windows]
        first, *others = self.layers

        normed = first.hidden_norm(features)
        joined = torch.cat([first.input_layernorm(embed(tokens).to(features.dtype)), normed], -1)
        # The cache goes by position, as its parameter's name differs between versions.
        attended, _ = first.self_attn(joined, rotation, masks[0], cache)
        hidden = (normed if self.config.norm_before_residual else features) + attended
        hidden = hidden + first.mlp(first.post_attention_layernorm(hidden))
        for layer, visible in zip(others, masks[1:]):
            hidden = layer(hidden, visible, positions, cache, position_embeddings=rotation)
        return self.norm(hidden) if self.config.norm_output else hidden

    def logits(self, target: Any, features: Tensor) -> Tensor:
        normed = features if self.config.norm_output else self.norm(features)
        if self.lm_head is None:
            return target.get_output_embeddings()(normed.to(target.dtype))
        return self.lm_head(normed)

    def tokens(self, choices: Tensor) -> Tensor:
        return choices if self.d2t is None else choices + self.d2t[choices]


def _rotary_embedding(layers: Any) -> nn.Module:
    rotary = _CLASSES[layers.model_type][2](layers)
    # A RoPE that stretches with the text's length would read that length on the host.
    rotary.rope_type = "default"
    return rotary


def _is_one_of(config: Any, architectures: Sequence[str]) -> bool:
    """A family's text and vision classes count as one. A name that is unknown may be any model."""
    classes = [getattr(transformers, name, None) for name in architectures]
    if not classes or None in classes or set(architectures) & set(config.architectures or ()):
        return True

    def families(kinds: Sequence[Any]) -> set[str]:
        return {kind.__module__.rpartition(".")[0] for kind in kinds}

    return bool(families(classes) & families([type(config), type(config.get_text_config())]))
