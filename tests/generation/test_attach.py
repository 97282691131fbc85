"""An attached model's own `generate` runs our loop, whatever is done to the model."""

import copy
import functools
import gc
import inspect
import io
import pickle
import types
import weakref

import peft
import pytest
import torch
import transformers
from generating import GREEDY, engine_of
from numerics import DEVICE
from tiny_models import tiny_encoder_decoder, tiny_model, tokens

import ntcompile
from ntcompile.errors import FallbackWarning

pytestmark = [pytest.mark.keeps_graphs, pytest.mark.usefixtures("traced")]
SHORT = GREEDY | {"max_new_tokens": 3}


@pytest.fixture
def model():
    return tiny_model("llama", num_hidden_layers=1)


@pytest.fixture
def ids():
    return tokens(1, 5)


@pytest.fixture
def is_served(steps, ids):
    """It also checks the tokens."""

    def call(generate, expected, **settings):
        steps.clear()
        assert torch.equal(generate(input_ids=ids, **SHORT | settings), expected)
        return bool(steps)

    return call


@pytest.fixture
def in_eager():
    """For tests of which loop runs, and not of how it runs."""
    with torch.compiler.set_stance("force_eager"):
        yield


def with_lora(model, task="CAUSAL_LM"):
    config = peft.LoraConfig(task_type=task, target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def test_attach_and_detach(model, ids, is_served, traced):
    expected, attributes = model.generate(ids, **SHORT), dict(vars(model))
    signature = inspect.signature(model.generate)
    assert ntcompile.detach(model) is model and vars(model) == attributes
    ntcompile.generate(model, ids, **SHORT)
    traced.clear()

    assert ntcompile.attach(ntcompile.attach(model)) is model
    generate = model.generate
    assert inspect.signature(generate) == signature
    assert is_served(generate, expected, disable_compile=True)
    assert is_served(functools.partial(ntcompile.generate, model), expected)
    pool = weakref.ref(engine_of(model).runner.pools.layers[0][0])
    ntcompile.detach(model)
    assert vars(model) == attributes and pool() is None and not traced
    assert not is_served(model.generate, expected) and not is_served(generate, expected)


@pytest.mark.parametrize("function", [ntcompile.attach, ntcompile.detach, ntcompile.release_cache])
def test_what_cannot_generate_is_refused(function, model):
    for other in ("a name", model.model, torch.nn.Sequential(model)):
        with pytest.raises(TypeError, match="no transformers model that can generate"):
            function(other)


def test_a_hand_over_warns_once_at_the_callers_line(model, ids, is_served):
    wrapped = with_lora(model)
    expected = wrapped.generate(input_ids=ids, **SHORT, num_beams=2)
    with pytest.warns(FallbackWarning, match="beam search") as caught:
        assert not is_served(ntcompile.attach(wrapped).generate, expected, num_beams=2)
    assert [warning.filename for warning in caught] == [__file__]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.usefixtures("in_eager")
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["plain", "peft"])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_generates_with_its_own_weights(clone, wrap, model, ids, is_served):
    model = wrap(model)
    before = model.generate(input_ids=ids, **SHORT)
    other = clone(ntcompile.attach(model))
    # Here nothing but the method refers to the copy.
    assert is_served(clone(model).generate, before)
    model.get_output_embeddings().weight.data.neg_()
    after = ntcompile.detach(model).generate(input_ids=ids, **SHORT)
    assert is_served(other.generate, before) and not torch.equal(before, after)
    assert not is_served(ntcompile.detach(other).generate, before)


def test_save_pretrained_writes_the_same_files(model, tmp_path):
    model.save_pretrained(tmp_path / "before")
    ntcompile.attach(model).save_pretrained(tmp_path / "after")
    before, after = ({f.name: f.read_bytes() for f in d.iterdir()} for d in tmp_path.iterdir())
    assert before == after and "model.safetensors" in before


def test_the_model_is_freed_with_its_last_reference(ids):
    model = ntcompile.attach(tiny_model("llama", num_hidden_layers=1))
    model.generate(ids, **SHORT)
    gc.collect()  # What Dynamo leaves.
    gc.disable()
    try:
        model.train().generate(ids, **SHORT)
        parts = model, model.lm_head.weight, engine_of(model).runner.pools.layers[0][0]
        references = list(map(weakref.ref, parts))
        del model, parts
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.usefixtures("in_eager")
@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
@pytest.mark.parametrize("when", ["before", "the wrapper", "its base"])
def test_peft(when, task, model, ids, is_served):
    wrapped = with_lora(ntcompile.attach(model) if when == "before" else model, task)
    expected = type(model).generate(model, ids, **SHORT)
    if when != "before":
        ntcompile.attach(wrapped if when == "the wrapper" else model)
    assert is_served(wrapped.generate, expected, disable_compile=True)
    assert is_served(functools.partial(ntcompile.generate, wrapped), expected)
    ntcompile.detach(model if task else wrapped)
    assert not is_served(wrapped.generate, expected)
    assert is_served(ntcompile.attach(wrapped).merge_and_unload().generate, expected)


def test_a_soft_prompt_around_an_attached_model_is_handed_over(model, ids, is_served):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    tuned, mask = peft.get_peft_model(model, config).eval(), torch.ones_like(ids)
    expected = tuned.generate(input_ids=ids, attention_mask=mask, **SHORT)
    ntcompile.attach(model)
    with pytest.warns(FallbackWarning):
        assert not is_served(tuned.generate, expected, attention_mask=mask)


def doubled(generate):
    return lambda **kwargs: 2 * generate(**kwargs)


@pytest.mark.usefixtures("in_eager")
def test_a_generate_that_was_set_before_or_after(model, ids, is_served):
    expected = model.generate(ids, **SHORT)
    own = model.generate = doubled(model.generate)
    with pytest.warns(FallbackWarning, match="of its own"):
        assert not is_served(ntcompile.attach(model).generate, 2 * expected)
    assert ntcompile.detach(model).generate is own

    model.generate = types.MethodType(ntcompile.generate, model)
    assert is_served(model.generate, expected, disable_compile=True)
    model.generate = doubled(ntcompile.attach(model).generate)
    assert is_served(ntcompile.attach(model).generate, 2 * expected)
    assert not is_served(ntcompile.detach(model).generate, 2 * expected)


@pytest.mark.usefixtures("in_eager")
@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_encoder_decoders(family, steps):
    model = tiny_encoder_decoder(family)
    source = torch.randn(1, 8, 20).to(DEVICE) if family == "whisper" else tokens(1, 5)
    expected = model.generate(source, max_new_tokens=3)
    generate = ntcompile.attach(model).generate
    assert torch.equal(generate(source, max_new_tokens=3, disable_compile=True), expected) and steps


@pytest.mark.parametrize("how", ["wrapper", "in place", "forward"])
def test_a_model_that_is_compiled(how, model, ids, is_served):
    def backend(*_):
        pytest.fail("generating compiled a graph of the user's")

    expected = model.generate(ids, **SHORT)
    if how == "wrapper":
        model = torch.compile(model, backend=backend)
    elif how == "in place":
        model.compile(backend=backend)
    else:
        model.forward = torch.compile(model.forward, backend=backend)
    assert is_served(ntcompile.attach(model).generate, expected)
    assert "generate" not in vars(getattr(ntcompile.detach(model), "_orig_mod", model))


@pytest.mark.usefixtures("in_eager")
def test_an_attached_assistant_in_transformers_loop(model, ids):
    assistant = ntcompile.attach(copy.deepcopy(model))
    with pytest.warns(FallbackWarning):
        text = model.generate(ids, **SHORT | {"eos_token_id": 2}, assistant_model=assistant)
    assert torch.equal(text, model.generate(ids, **SHORT))


def test_disable_compile_in_a_config_stays_set(model, ids, is_served):
    config = transformers.GenerationConfig(disable_compile=True)
    expected = model.generate(ids, **SHORT)
    assert is_served(ntcompile.attach(model).generate, expected, generation_config=config)
    assert config.disable_compile
