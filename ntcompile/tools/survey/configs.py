"""Shrink any transformers config to a few small layers, by the names of its fields."""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import Any, NamedTuple

VOCABULARY, WIDTH, PATCH, IMAGE_SIZE = 128, 64, 4, 16
# The ids from here on are for special tokens, such as an image's placeholder.
FIRST_SPECIAL = 100

# The first pattern that matches a whole field name gives the most that the field may be.
_SIZES = {
    r".*vocab(_size.*)?": VOCABULARY,
    r".*compress_ratio|index_kpool": 2,
    r"indexer_kv_heads": 1,
    # With few heads, many of an indexer's scores are zero, and `topk` may break their tie any way.
    r"index_n_heads": 16,
    r"attention_hidden_size|mamba_d_ssm": 2 * WIDTH,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"qk_nope_head_dim|v_head_dim": 8,
    r"(mamba|ssm)_(n|num)_heads|n_mamba_heads": 8,
    r".*(n|num)_groups?|topk_group|.*shared_experts": 1,
    r".*(head_dim|d_head|dim_head|head_size|kv_channels|d_kv)": 16,
    r".*(key_value|kv)_(n_)?heads.*|.*key_heads": 2,
    r".*(attention_heads(_per_layer)?|n_heads?|num_heads|value_heads)": 4,
    r".*(per_tok|per_token|top_?k)|moe_k|top_k_experts": 2,
    r".*(n|num)_(local_|routed_|zero_)?experts?|.*expert_num": 4,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_ff|dff|d_inner|n_inner|dim_ff)": 128,
    r"mlp_dim|share_expert_dim": 128,
    r".*lora_rank|.*state_size|.*d_state|(?!acoustic).*chunk_size|.*per_layer_input|.*dt_rank": 16,
    r".*(hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_(size|dim)|proj_dim)": WIDTH,
    r"lru_width|.*(projection|output|hidden|projector_input)_dim|hidden_size_global": WIDTH,
    r"sliding_window(_size)?|window_size|attention_window(_size)?|indexer_budget": 8,
    r"local_attention|keep_window_size|index_block_size": 8,
    r"num_nextn_predict_layers": 0,
    r"base_channels": 32,
    r"patch_size": PATCH,
    r"image_size": IMAGE_SIZE,
    r"num_(patches|image_tokens)": (IMAGE_SIZE // PATCH) ** 2,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|resampler_n_latents": 4,
    r"max_source_positions|num_mel_bins|input_feat_per_channel": 16,
}
_SETTINGS = {
    "axial_pos_embds_dim": (WIDTH // 2, WIDTH // 2),
    "default_language": "en_XX",
    "expand": 1,
    "image_grid_pinpoints": [[IMAGE_SIZE, IMAGE_SIZE]],
    "mamba_d_head": 16,
    "projector_patch_to_query_dict": {(IMAGE_SIZE // PATCH) ** 2: 4},
    "qk_dim_factor": 1.0,
    "vocabulary_map": {"<image>": VOCABULARY - 1},
}


def _in_turn(*kinds: str) -> dict[str, Any]:
    return {"num_hidden_layers": 2 * len(kinds), "layer_types": list(kinds) * 2}


# What released models have and a default config lacks, for each config that has the named fields.
_RELEASED: dict[str, dict[str, Any]] = {
    "conv_L_cache": _in_turn("conv", "full_attention"),
    "mamba_expand position_embedding_type": _in_turn("linear_attention", "full_attention"),
    "attn_layer_indices": {"attn_layer_indices": [1]},
    "shared_intermediate_size": {"shared_intermediate_size": 128},
    "num_kv_shared_layers": {"num_kv_shared_layers": 2},
    "attention_k_eq_v": {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"},
    "top_k_experts": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "clip_qkv kv_n_heads": {"clip_qkv": 8.0, "rope_theta": 1e4},
    "num_layers_per_stack": {"H_cycles": 1, "L_cycles": 1, "num_layers_per_stack": 1},
    "zero_expert_num": {"head_dim": 8},
    "position_id_per_seconds": {"vision_start_token_id": 3},
    "encoder_config pad_head_dim_to_multiple_of": {"num_key_value_heads": 4},
}
_BLANK_LAYERS = {"layer_types": ["full_attention"], "mlp_layer_types": ["dense", "sparse"]}
_DEPTH = re.compile(
    r"(num|n)_(hidden_|encoder_|decoder_|global_)?layers?|depth|layers|num_blocks"
    r"|.*((en|de)coder_layers|_num_hidden_layers|_depth)|aligner_num_add_layers"
)
# Where a model's rarer layers are, once it is short.
_PLACES = {
    r"attn_layer_period": 4,
    r".*_layer_(offset|period|interval)|.*_every_n_layers|sliding_window_pattern|.*_sparse_step": 2,
    r"first_k_dense_replace|num_dense_layers|insert_layer_id": 1,
    r"num_sparse_.*_layers": 1,
    r".*_(indexes|indices|layer_ids)|cross_attention_layers": [1],
    r"vision_feature_layers": [-2, -1],
    r"attention_types": [[["global", "local"], 1]],
    r"block_types": ["recurrent", "attention"],
}


class Shape(NamedTuple):
    """With no `depth`, a model keeps all its layers."""

    fills_blanks: bool
    depth: int | None
    is_grouped: bool


def _looked_up(table: dict[str, Any], name: str) -> Any:
    return next((value for rule, value in table.items() if re.fullmatch(rule, name)), None)


def _per_layer(values: Any, depth: int) -> list[Any]:
    """Each kind of layer that the full model has, in turn."""
    kinds = [kind for index, kind in enumerate(values) if kind not in values[:index]]
    return list(itertools.islice(itertools.cycle(kinds), depth))


def _narrowed(name: str, value: Any, shape: Shape) -> Any:
    if (size := _looked_up(_SIZES, name)) is None:
        return value
    if isinstance(value, (list, tuple)):
        return type(value)(_narrowed(name, item, shape) for item in value)
    if size == 2 and "heads" in name and not shape.is_grouped:
        return value and 4
    if value is None and shape.fills_blanks:
        return size
    return min(size, value) if type(value) is int else value


def _shortened(name: str, value: Any, depth: int, full_depth: int | None) -> Any:
    is_list, places = isinstance(value, (list, tuple)), _looked_up(_PLACES, name)
    if is_list and len(value) == full_depth:
        return type(value)(_per_layer(value, depth))
    if type(value) is int and places is not None:
        return min(value, places)
    if is_list and value and places is not None:
        return type(value)(places)
    return depth if type(value) is int and _DEPTH.fullmatch(name) else value


def _rope(config: Any, shape: Shape) -> Any:
    """The default split of a head between an image's axes is for heads of 128."""
    rope = config.rope_parameters
    if rope == {}:
        return {"full_attention": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    has_axes = shape.fills_blanks or "mrope_section" in config.ignore_keys_at_rope_validation
    if not (has_axes and rope and "rope_theta" in rope):
        return rope
    pairs = int(8 * rope.get("partial_rotary_factor", 1))
    third = -(-pairs // 3)
    return rope | {"mrope_section": [third, third, pairs - 2 * third]}


def shrunk(config: Any, shape: Shape, specials: dict[Any, int] | None = None) -> Any:
    """`specials` has the new ids of the special tokens, which all of a model's configs share."""
    specials = {} if specials is None else specials
    names = [field.name for field in dataclasses.fields(config) if field.name in vars(config)]
    released = (given for fields, given in _RELEASED.items() if {*fields.split()} <= {*names})
    changes = {name: value for given in released for name, value in given.items()}
    config = type(config)(**changes) if changes else config
    full_depth = getattr(config, "num_hidden_layers", None)
    for name in names:
        old = new = vars(config).get(name)
        if name == "vision_config" and old is None:
            new = shrunk(config.sub_configs[name](), shape, specials)
        elif dataclasses.is_dataclass(old):
            new = shrunk(old, shape, specials)
        elif name in _SETTINGS:
            new = _SETTINGS[name]
        elif name == "rope_parameters":
            new = _rope(config, shape)
        elif re.search("token_(id|index)$|^im_.*_id$", name):
            if (type(old) is int and old >= FIRST_SPECIAL) or (old is None and "image" in name):
                new = specials.setdefault(old, FIRST_SPECIAL + len(specials))
        elif name in _BLANK_LAYERS and old is None and shape.fills_blanks:
            new = _per_layer(_BLANK_LAYERS[name], shape.depth or full_depth or 0)
        else:
            new = _narrowed(name, old, shape)
            new = _shortened(name, new, shape.depth, full_depth) if shape.depth else new
        is_size = _looked_up(_SIZES, name) is not None and new is not None
        if new is not old or is_size or (isinstance(old, (bool, str)) and name[0] != "_"):
            changes[name] = new
    return type(config)(**changes)
