"""Calls and models that the engine must not mistake for plain ones, and models that change."""

import functools
import types

import numpy as np
import peft
import pytest
import torch
import transformers
from generating import GREEDY, LOGITS, agree, engine_of, padded
from numerics import DEVICE
from tiny_models import tiny_model, tokens

import ntcompile
from ntcompile.errors import FallbackWarning

pytestmark = [pytest.mark.keeps_graphs, pytest.mark.usefixtures("traced")]
VERBOSE = False


@pytest.fixture
def model():
    return tiny_model("llama", num_hidden_layers=2, pad_token_id=None)


def handed_over(reason, model, *args, **kwargs):
    with pytest.warns(FallbackWarning, match=f"leaves this request.*{reason}"):
        return agree(model, *args, **kwargs)


def with_lora(model):
    targets = {"target_modules": ["q_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **targets)).eval()


@pytest.mark.parametrize(
    "given",
    [
        {"max_new_tokens": np.int64(4)},
        {"eos_token_id": [[token] for token in range(40)]},
        {"stopping_criteria": [transformers.MaxLengthCriteria(n) for n in (14, 11)]},
        {
            "eos_token_id": list(range(64)),
            "logits_processor": [transformers.MinLengthLogitsProcessor(0, list(range(64)), DEVICE)],
        },
        {
            "attention_mask": torch.tensor([[1, 0, 1] * 3, [1] * 7 + [0] * 2], device=DEVICE),
            **LOGITS,
        },
    ],
    ids=["numpy_length", "ends_in_a_matrix", "two_limits", "minimum_of_zero", "holes"],
)
def test_served(model, given):
    agree(model, tokens(2, 9), **given)


def test_positional_arguments(model):
    arguments = tokens(1, 5), transformers.GenerationConfig(max_new_tokens=2)
    assert torch.equal(ntcompile.generate(model, *arguments), model.generate(*arguments))


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"is_causal": False}, "passes the model is_causal"),
        ({"position_ids": torch.arange(9, device=DEVICE)[None] / 2}, "fractions"),
        ({"attention_mask": torch.tensor([[1] * 9, [0] * 9], device=DEVICE)}, "all padding"),
    ],
)
def test_unusual_arguments(model, given, reason):
    handed_over(reason, model, tokens(2, 9), **given, **LOGITS)


def test_a_model_that_drops_its_cache_at_some_length():
    model = tiny_model("phi3", original_max_position_embeddings=11)
    handed_over("its own way", model, tokens(2, 9), **LOGITS)
    agree(model, tokens(2, 12), **LOGITS)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"sliding_window": 4}),
        ("gpt_neo", {}),
    ],
    ids=["bidirectional", "window_of_the_cache", "query_is_last"],
)
def test_models_whose_prompts_transformers_reads(family, changes):
    model = tiny_model(family, None, **changes)
    agree(model, **padded(), **LOGITS)
    assert not engine_of(model).interface.reads_prompts
    if family != "gpt_neo":
        handed_over("turns the cache off", model, tokens(2, 9), use_cache=False)


def test_no_cache_is_asked_for(model):
    agree(model, **padded(), **LOGITS, use_cache=False)


def test_a_scale_of_the_whole_batch(model):
    class Quantised(torch.nn.Linear):
        def forward(self, x):
            scale = x.abs().amax() / 127
            return super().forward((x / scale).round() * scale)

    model.model.layers[1].mlp.down_proj.__class__ = Quantised
    handed_over("other rows", model, tokens(1, 2), **LOGITS)


def test_a_model_that_counts_its_calls(model):
    class Drifting(type(model.model.norm)):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model.model.norm.__class__, model.model.norm.calls = Drifting, 0
    handed_over("changes the model", model, tokens(1, 2))


def test_dropout_draws_what_it_does_in_transformers():
    model, ids, texts = tiny_model("llama", attention_dropout=0.5).train(), tokens(2, 9), []
    with pytest.warns(FallbackWarning, match="random numbers"):
        for generate in (functools.partial(ntcompile.generate, model), model.generate):
            torch.manual_seed(1)
            texts.append(generate(ids, **GREEDY | {"do_sample": True}))
    assert torch.equal(*texts)


def test_positions_at_the_end_of_a_learned_table():
    model, positions = tiny_model("gpt2"), torch.arange(500, 509, device=DEVICE)[None]
    agree(model, tokens(2, 9), position_ids=positions, max_new_tokens=3)


@pytest.mark.parametrize("family", ["bloom", "bart"])
def test_a_model_that_needs_one_length_for_all_rows(family):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
    model, ids = tiny_model(family, None, **sizes), tokens(2, 9)
    agree(model, ids, attention_mask=torch.ones_like(ids).triu(), **LOGITS)
    assert not engine_of(model).interface.is_packed


def test_a_soft_prompt_after_a_plain_request(model):
    ids = tokens(2, 9)
    plain = agree(model, ids)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    tuned = peft.get_peft_model(model, config).eval()
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert not torch.equal(handed_over("PEFT", tuned, **given), plain)
    agree(model, ids)


def test_a_hand_over_leaves_an_adapter_on(model):
    adapted, ids = with_lora(model), tokens(1, 9)
    before = agree(adapted, input_ids=ids)
    base = handed_over(
        "disable_compile", adapted, input_ids=ids, adapter_names=["__base__"], disable_compile=True
    )
    assert torch.equal(agree(adapted, input_ids=ids), before) and not torch.equal(base, before)
    with adapted.disable_adapter():
        assert torch.equal(agree(adapted, input_ids=ids), base)


def test_an_overridden_loop(model):
    class Restricted(type(model)):
        def _sample(self, input_ids, logits_processor, **kwargs):
            logits_processor.append(transformers.SuppressTokensLogitsProcessor(range(99), DEVICE))
            return super()._sample(input_ids, logits_processor, **kwargs)

    model.__class__ = Restricted
    handed_over("its own way", model, tokens(1, 5))


def test_a_generate_of_its_own(model):
    class Shouting(type(model)):
        def generate(self, ids, **kwargs):
            return ids if ids.shape[1] == 1 else super().generate(ids + 1, **kwargs) * 2

    model.__class__ = Shouting
    agree(model, tokens(1, 5).clamp(max=99))
    handed_over("beam search", model, tokens(1, 5).clamp(max=99), num_beams=2)
    handed_over("of its own", model, tokens(1, 1))


@pytest.mark.parametrize("bind", [types.MethodType, functools.partial])
def test_installed_as_the_models_method(model, bind):
    ids = tokens(1, 5)
    expected = [model.generate(ids, **GREEDY, num_beams=beams) for beams in (1, 2)]
    model.generate = bind(ntcompile.generate, model)
    assert torch.equal(model.generate(ids, **GREEDY), expected[0])
    with pytest.warns(FallbackWarning, match="beam search"):
        assert torch.equal(model.generate(ids, **GREEDY, num_beams=2), expected[1])


def test_it_is_no_custom_generate(model):
    with pytest.raises(TypeError, match="custom_generate"):
        model.generate(tokens(1, 5), **GREEDY, custom_generate=ntcompile.generate)


@pytest.mark.parametrize("options", [{"ntops.verfy": True}, {"max_autotun": True}])
def test_a_mistyped_option_raises(model, options):
    config = transformers.CompileConfig(backend="ntops", mode=None, options=options)
    with pytest.raises((ValueError, RuntimeError), match=next(iter(options))):
        ntcompile.generate(model, tokens(1, 5), **GREEDY, compile_config=config)


@torch.library.custom_op("ntcompile_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def test_a_step_that_cannot_be_recorded_says_so(model):
    model.model.norm.forward = lambda x: doubled(x)
    with pytest.warns(FallbackWarning, match="no CUDA graph, because the model calls .*doubled"):
        agree(model, tokens(1, 5))


def test_changes_between_requests(model):
    ids, weight = tokens(2, 9), model.model.layers[0].mlp.down_proj.weight
    agree(model, ids)
    weight.data = weight.data.T.contiguous().T
    agree(model, ids)
    model.config.num_hidden_layers = 1
    agree(model, ids, **LOGITS)


def test_a_reason_goes_with_its_cause(model, monkeypatch):
    def chatty(x):
        if VERBOSE:
            print(end="")
        return x

    ids, model.model.norm.forward = tokens(2, 9), chatty
    monkeypatch.setitem(globals(), "VERBOSE", True)
    handed_over("as one graph", model, ids)
    monkeypatch.setitem(globals(), "VERBOSE", False)
    agree(model, ids)


def test_a_model_that_changes_at_every_request(model):
    ids, attention = tokens(1, 1), model.model.layers[0].self_attn
    with torch._dynamo.config.patch(recompile_limit=2):
        for attention.scaling in (0.3, 0.4):
            agree(model, ids, max_new_tokens=2)
        attention.scaling = 0.5
        handed_over("keeps changing", model, ids)
        agree(model, ids)


def _replace_a_weight(model):
    model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight.detach())


def _add_a_hook(model):
    model.model.norm.register_forward_hook(lambda _, inputs, output: -output)


@pytest.mark.parametrize("argument", ["logits_processor", "stopping_criteria"])
@pytest.mark.parametrize("change", [_replace_a_weight, _add_a_hook])
def test_a_change_in_the_middle_of_a_text(change, argument, recwarn):
    def generate(function):
        def callback(ids, scores):
            if ids.shape[1] == 10:
                change(model)
            return scores if argument == "logits_processor" else False

        torch.manual_seed(0)
        model, given = tiny_model("llama"), GREEDY | {"max_new_tokens": 12, argument: [callback]}
        return function(model, tokens(2, 5), **given)

    assert torch.equal(
        generate(ntcompile.generate), generate(transformers.GenerationMixin.generate)
    )
    reasons = [str(w.message) for w in recwarn if w.category is FallbackWarning]
    assert ["middle of a text" in reason for reason in reasons] == [True] * (change is _add_a_hook)


def test_peft_wraps_a_model_whose_generate_is_ours():
    model, ids = tiny_model("llama"), tokens(2, 5)
    model.generate = types.MethodType(ntcompile.generate, model)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    wrapped = peft.get_peft_model(model, config).eval()
    ours = ntcompile.generate(wrapped, ids, **GREEDY)
    assert torch.equal(ours, type(model).generate(model, ids, **GREEDY))
