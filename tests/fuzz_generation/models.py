"""The models that a sequence starts from, and the changes that are made to them between requests.

A change is made to two equal models. It returns a function that undoes it, if it can be undone.
"""

import copy
import dataclasses
import types

import peft
import torch
import transformers
from tiny_models import LIMITED_TIME_STEPS, SIZES, VISION, tiny_model, tiny_vision_model

import ntcompile

VOCABULARY = SIZES["vocab_size"]
POSITIONS = 96
_BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64}

_ADAPTED = "q_proj", "v_proj", "kv_b_proj", "c_attn", "query_key_value", "in_proj_qkv", "lm_head"


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    settings: dict = dataclasses.field(default_factory=dict)
    # Whether its modules have Llama's names, which the changes use.
    is_llama_like: bool = True
    attentions: tuple = ("sdpa", "sdpa", "eager")
    is_served: bool = True
    has_learned_positions: bool = False
    takes_positions: bool = True
    has_states: bool = False

    def build(self, attention):
        if self.model_type in VISION:
            return tiny_vision_model(self.model_type)
        settings = {"max_position_embeddings": POSITIONS, **self.settings}
        return tiny_model(self.model_type, attention, **settings)


FAMILIES = {
    "llama": Family("llama"),
    "qwen3": Family("qwen3"),
    "window": Family("mistral"),
    "two_kinds_of_layer": Family("gemma3_text", {"sliding_window": 20}),
    "experts": Family("mixtral", {"experts_implementation": "batched_mm"}, is_llama_like=False),
    "latent": Family("deepseek_v3", {"first_k_dense_replace": 2}, is_llama_like=False),
    "learned_positions": Family("gpt2", is_llama_like=False, has_learned_positions=True),
    "alibi": Family("bloom", {}, False, ("eager",), True, True, takes_positions=False),
    "positions_from_the_cache": Family("bart", _BART, False, ("sdpa",), True, True, False),
    "delta_rule": Family("qwen3_5_text", is_llama_like=False, has_states=True),
    "convolution": Family("lfm2", is_llama_like=False, has_states=True),
    "mamba": Family("nemotron_h", LIMITED_TIME_STEPS, is_llama_like=False, has_states=True),
    "vision": Family("gemma3", is_llama_like=False, attentions=("sdpa",)),
    "vision_with_axes": Family("qwen3_5", {}, False, ("sdpa",), has_states=True),
    "bidirectional": Family("gemma3_text", {"use_bidirectional_attention": True}, is_served=False),
    "window_of_the_cache": Family("llama", {"sliding_window": 9}, is_served=False),
}

CHANGES = {}
# These make a model that may be handed over.
UNUSUAL = set()


def change(function):
    CHANGES[function.__name__] = function
    return function


def unusual(function):
    UNUSUAL.add(function.__name__)
    return change(function)


def base_of(model):
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def _first_layer(model):
    return base_of(model).model.layers[0]


def _setting(holder, name, value):
    had, before = name in vars(holder), getattr(holder, name)
    setattr(holder, name, value)
    return lambda: setattr(holder, name, before) if had else delattr(holder, name)


def _last_matrix(model):
    """One that comes before a layer's keys and values, and is no embedding."""
    matrices = [p for n, p in model.named_parameters() if p.ndim == 2 and ".0." in n]
    return matrices[-1]


@change
def weight_updated(holder):
    with torch.no_grad():
        _last_matrix(holder.model).neg_()


@change
def weight_updated_unversioned(holder):
    weight = _last_matrix(holder.model)
    weight.data.copy_(weight.data.roll(1, 1))


@change
def weight_moved(holder):
    weight = _last_matrix(holder.model)
    weight.data = weight.data * -1.5


@change
def weight_laid_out_anew(holder):
    weight = _last_matrix(holder.model)
    weight.data = weight.data.T.contiguous().T


@change
def llama_weight_replaced(holder):
    norm = _first_layer(holder.model).post_attention_layernorm
    norm.weight = torch.nn.Parameter(norm.weight.detach().flip(0) * 2)


@change
def llama_scaling(holder):
    attention = _first_layer(holder.model).self_attn
    return _setting(attention, "scaling", attention.scaling * 2)


@change
def llama_activation(holder):
    mlp = _first_layer(holder.model).mlp
    mlp.act_fn = torch.nn.Tanh()


@change
def llama_fewer_layers(holder):
    config = base_of(holder.model).config
    if getattr(config, "layer_types", None) is None:
        return _setting(config, "num_hidden_layers", 1)


@change
def llama_lora(holder):
    if not isinstance(holder.model, peft.PeftModel):
        config = peft.LoraConfig(
            r=4,
            target_modules=["q_proj", "down_proj"],
            init_lora_weights=False,
            task_type="CAUSAL_LM",
        )
        holder.model = peft.get_peft_model(holder.model, config).eval()
    elif holder.has_lora:
        holder.model.base_model.disable_adapter_layers()
        return holder.model.base_model.enable_adapter_layers


def with_adapters(model, draw):
    """Two of one shape, and one of another."""
    present = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    targets = [name for name in _ADAPTED if name in present]
    alike = {"r": 4, "target_modules": targets}
    other = {"r": 2, "target_modules": draw.sample(targets, 2), "rank_pattern": {targets[0]: 7}}
    for index, settings in enumerate((alike, alike, other)):
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=2 + 3 * index, **settings
        )
        if index:
            model.add_adapter(f"task{index}", config)
        else:
            model = peft.get_peft_model(model, config, "task0")
    return model.eval()


def adapter_switched(holder):
    names = list(holder.model.peft_config)
    holder.model.set_adapter(names[(names.index(holder.model.active_adapter) + 1) % len(names)])


@change
def installed_as_the_method(holder):
    if holder.is_ours:
        model = holder.model
        model.generate = types.MethodType(ntcompile.generate, model)
        return lambda: vars(model).pop("generate", None)


@change
def attached(holder):
    if holder.is_ours:
        ntcompile.attach(holder.model)
        return lambda: ntcompile.detach(holder.model)


@change
def attached_and_copied(holder):
    """The copy is left behind, since an earlier change may have to be undone on the model."""
    if holder.is_ours:
        ntcompile.detach(copy.deepcopy(ntcompile.attach(holder.model)))


@change
def cache_released(holder):
    ntcompile.release_cache(holder.model)


@change
def frozen(holder):
    holder.model.requires_grad_(False)
    return lambda: holder.model.requires_grad_(True)


@change
def trained_under_checkpointing(holder):
    """The update is fixed, since gradients need not be the same from run to run."""
    model = base_of(holder.model)
    # In training mode, older versions of transformers would generate without their cache.
    if model.supports_gradient_checkpointing and not model.training:
        model.gradient_checkpointing_enable()
    model.config.use_cache = False
    weight_updated(holder)


@change
def llama_training_mode(holder):
    """As TRL generates."""
    base_of(holder.model).gradient_checkpointing_disable()
    holder.model.train()
    return holder.model.eval


@unusual
def llama_soft_prompt(holder):
    before = holder.model
    if not isinstance(before, peft.PeftModel):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        holder.model = peft.get_peft_model(before, config).eval()
        return lambda: setattr(holder, "model", before)


@unusual
def hook(holder):
    head = base_of(holder.model).get_output_embeddings()
    return head.register_forward_hook(lambda _, inputs, output: -output).remove


@unusual
def llama_print(holder):
    norm = base_of(holder.model).model.norm
    return _setting(norm, "forward", lambda x: print(end="") or type(norm).forward(norm, x))


@unusual
def llama_scale_of_the_whole_tensor(holder):
    mlp = _first_layer(holder.model).mlp
    return _setting(mlp, "forward", lambda x: type(mlp).forward(mlp, x / x.abs().amax() * 3))


@unusual
def llama_dropout(holder):
    attention = _first_layer(holder.model).self_attn
    undo = _setting(attention, "attention_dropout", 0.5), _setting(attention, "training", True)
    return lambda: [step() for step in undo]


@unusual
def overridden_loop(holder):
    model = base_of(holder.model)
    stock = type(model)

    class Restricted(stock):
        def _sample(self, input_ids, logits_processor, **kwargs):
            logits_processor.insert(0, transformers.SuppressTokensLogitsProcessor(range(3, 99)))
            return super()._sample(input_ids, logits_processor, **kwargs)

    model.__class__ = Restricted
    return lambda: setattr(model, "__class__", stock)
