"""Calls from several threads share steps, and none harms another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from generating import GREEDY, agree, engine_of
from tiny_models import tiny_model, tokens

import ntcompile
from ntcompile.generation import runner

pytestmark = [pytest.mark.keeps_graphs, pytest.mark.usefixtures("traced")]
LONG = GREEDY | {"max_new_tokens": 40}
PATIENCE = 120


@pytest.fixture
def model():
    model = tiny_model("llama", num_hidden_layers=2, pad_token_id=None)
    agree(model, tokens(2, 5))
    return model


class Streamer:
    """It calls `act` with the number of new tokens so far."""

    def __init__(self, act):
        self.act, self.count = act, 0

    def put(self, _):
        self.act(self.count)
        self.count += 1

    def end(self):
        pass


def together(model, *calls):
    """Each call is its prompt and what its streamer does. All have begun before any goes on."""
    barrier = threading.Barrier(len(calls), timeout=PATIENCE)

    def serve(ids, act):
        streamer = Streamer(lambda count: barrier.wait() if count == 1 else act(count))
        return ntcompile.generate(model, ids, **LONG, streamer=streamer)

    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(serve, *call) for call in calls]


def nothing(_):
    pass


def test_they_share_steps(model, steps):
    prompts = [tokens(1, length) for length in (3, 20, 9, 14)]
    futures = together(model, *((ids, nothing) for ids in prompts))
    for ids, future in zip(prompts, futures):
        assert torch.equal(future.result(), model.generate(ids, **LONG))
    assert max(rows for read, rows in steps if not read) > 1 and len(steps) < 3 * 40


def test_a_slow_streamer_holds_nobody_up(model):
    slow, quick, has_ended = tokens(1, 4), tokens(1, 6), threading.Event()
    waited = []
    futures = together(
        model,
        (slow, lambda count: count == 2 and waited.append(has_ended.wait(PATIENCE))),
        (quick, lambda count: count == 40 and has_ended.set()),
    )
    assert waited == [True]
    for ids, future in zip((slow, quick), futures):
        assert torch.equal(future.result(), model.generate(ids, **LONG))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_streamers_error_is_its_own(model, error):
    def fail(count):
        if count == 5:
            raise error

    ids = tokens(2, 6)
    failed, other = together(model, (tokens(1, 4), fail), (ids, nothing))
    assert type(failed.exception()) is error
    assert torch.equal(other.result(), model.generate(ids, **LONG))
    assert not engine_of(model).requests


def test_an_interrupt_in_the_middle_of_a_step(model, monkeypatch):
    def launch(self, step, *sizes):
        launched = original(self, step, *sizes)
        if len(step.sampled) == 2 and not step.chunks and all(begun) and not interrupts:
            interrupts.append(step)
            raise KeyboardInterrupt
        return launched

    interrupts, original, prompts = [], runner.Runner.launch, [tokens(1, 4), tokens(1, 7)]
    monkeypatch.setattr(runner.Runner, "launch", launch)
    begun = [False, False]
    acts = (lambda count, i=i: begun.__setitem__(i, count > 1) for i in range(2))
    futures = together(model, *zip(prompts, acts))
    ((ids, survivor),) = (pair for pair in zip(prompts, futures) if not pair[1].exception())
    assert torch.equal(survivor.result(), model.generate(ids, **LONG))


def test_a_call_from_within_another(model):
    outer, inner = tokens(1, 4), tokens(2, 7)
    streamer = Streamer(lambda count: count == 3 and agree(model, inner))
    ours = ntcompile.generate(model, outer, **LONG, streamer=streamer)
    assert torch.equal(ours, model.generate(outer, **LONG))


@pytest.mark.gpu
def test_another_thread_draws_while_steps_are_recorded(model):
    is_done = threading.Event()

    def draw():
        while not is_done.is_set():
            torch.rand(8, device="cuda")

    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(draw)
        try:
            for batch in (17, 9, 5, 3):
                agree(model, tokens(batch, 5))
        finally:
            is_done.set()
    drawing.result()
    assert sum(bool(entry.replay) for entry in engine_of(model).runner.graphs._entries.values()) > 3


@pytest.mark.gpu
def test_a_caller_on_its_own_stream(model):
    with torch.cuda.stream(torch.cuda.Stream()):
        agree(model, tokens(3, 9), return_dict_in_generate=True, output_logits=True)
