"""Training and generating take turns on one model."""

import copy
import functools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
from generating import GREEDY, LOGITS, engine_of
from numerics import DEVICE
from tiny_models import IMAGE, as_processed, tiny_model, tiny_vision_model, tokens

import ntcompile
from ntcompile.errors import FallbackWarning
from ntcompile.generation import attachment
from ntcompile.generation.adapters import models

pytestmark = [
    pytest.mark.keeps_graphs,
    pytest.mark.usefixtures("traced"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
SHORT = GREEDY | LOGITS | {"max_new_tokens": 3}


@pytest.fixture
def model():
    return ntcompile.attach(tiny_model("llama", num_hidden_layers=1))


@pytest.fixture
def probes(monkeypatch):
    """The names of the trials in eager."""

    def noting(holder, name):
        original = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *args: made.append(name) or original(*args))

    made = []
    noting(models.Served, "_probed")
    noting(models, "ignores_training")
    return made


def agree(model, tolerance=1e-4):
    """With one pass over the text, since some versions cannot generate under checkpointing."""
    ours = model.generate(tokens(1, 5), **SHORT)
    with torch.no_grad():
        theirs = model(ours.sequences[:, :-1]).logits[0, 4:].float()
    torch.testing.assert_close(torch.cat(ours.logits), theirs, atol=tolerance, rtol=tolerance)


def train_a_step(model):
    model.train().requires_grad_(True)
    model.gradient_checkpointing_enable()
    model.config.use_cache, ids = False, tokens(2, 6)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert all(weight.grad.any() for weight in model.parameters())
    model.zero_grad()


# How a turn of generating may find the model.
TURNS = [
    lambda model: model.eval(),
    lambda model: model.gradient_checkpointing_disable(),
    lambda model: model.train(),
    lambda model: model.eval().requires_grad_(False),
    lambda model: model.model.requires_grad_(False),
    ntcompile.release_cache,
]


def test_no_turn_compiles_again(model, traced, probes, steps):
    agree(model)
    traced.clear()
    for _ in range(2):
        probes.clear()
        for prepare in TURNS:
            train_a_step(model)
            prepare(model)
            state = [(m.training, dict(m._forward_hooks), dict(vars(m))) for m in model.modules()]
            steps.clear()
            agree(model)
            after = [(m.training, m._forward_hooks, vars(m)) for m in model.modules()]
            assert steps and state == after
    assert not traced and not probes


def test_under_accelerates_autocast(model, traced, probes):
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")
    try:
        model, counts = accelerator.prepare(model), []
        assert "forward" in vars(model)
        for prepare in TURNS[:3] * 2:
            train_a_step(model)
            prepare(model)
            agree(model, tolerance=0.1)
            counts.append((len(traced), len(probes)))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert counts[0][0] == counts[-1][0] == 2 and counts[2] == counts[-1]


@pytest.mark.parametrize("spelling", ["closure", "partial"])
def test_a_forward_that_holds_the_model(spelling, model):
    forward = model.forward
    wrapper = (lambda *a, **k: forward(*a, **k)) if spelling == "closure" else None
    wrapper = wrapper or functools.partial(type(model).forward, model)
    model.forward = functools.update_wrapper(wrapper, forward)
    train_a_step(model)
    agree(model)


@pytest.mark.parametrize(
    ("factor", "change"),
    [
        (lambda norm: 2 if norm.training else 1, lambda model: model.train()),
        (lambda norm: 1 + (norm.training and torch.rand(()) < 1e-9), lambda model: model.train()),
        (lambda norm: 2 - norm.weight.requires_grad, lambda model: model.requires_grad_(False)),
    ],
    ids=["mode", "a_rare_draw", "requires_grad"],
)
@torch.compiler.set_stance("force_eager")
def test_a_model_whose_results_depend_on_training(factor, change, model):
    class Scaled(type(model.model.norm)):
        def forward(self, x):
            return super().forward(x) * factor(self)

    model.model.norm.__class__ = Scaled
    agree(model)
    change(model)
    with pytest.warns(FallbackWarning, match="its being trained"):
        agree(model)


@torch.compiler.set_stance("force_eager")
def test_images_in_training_mode_under_checkpointing():
    model, ids = tiny_vision_model("gemma3"), tokens(1, 7).clamp(max=100)
    ids[0, 1:5] = IMAGE
    given = as_processed("gemma3", ids) | GREEDY
    expected = model.generate(ids, **given)
    model.train().gradient_checkpointing_enable()
    assert torch.equal(ntcompile.generate(model, ids, **given), expected)


def test_a_hook_of_the_users_beside_the_one_for_gradients(model):
    model.enable_input_require_grads()
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: -output)
    with pytest.warns(FallbackWarning, match="hooks"):
        agree(model)


def pool_of(model):
    return weakref.ref(engine_of(model).runner.pools.layers[0][0])


def test_a_release_spares_the_calls_that_are_under_way(model, traced):
    def pause(text, scores):
        started.set()
        return not released.wait(60)

    ids, started, released = tokens(1, 5), threading.Event(), threading.Event()
    expected = model.generate(ids, **GREEDY)
    traced.clear()
    with ThreadPoolExecutor(1) as thread:
        text = thread.submit(model.generate, ids, **GREEDY, stopping_criteria=[pause])
        assert started.wait(60)
        pool = pool_of(model)
        ntcompile.release_cache(model)
        assert torch.equal(model.generate(ids, **GREEDY), expected)
        released.set()
        assert torch.equal(text.result(), expected)
    assert pool() is None and not traced


def test_releases_do_not_count_as_changes(model):
    with torch._dynamo.config.patch(recompile_limit=2):
        for _ in range(3):
            ntcompile.release_cache(model)
            agree(model)
        agree(model.train())


def test_a_model_in_training_keeps_only_a_small_cache(model, monkeypatch):
    other = copy.deepcopy(model)
    agree(model.train())
    pool = pool_of(model)
    monkeypatch.setattr(attachment, "_SPARED_SHARE", 0)
    agree(model)
    agree(other)
    assert pool() is None and not models._MEMORIES[model].engines and pool_of(other)() is not None
