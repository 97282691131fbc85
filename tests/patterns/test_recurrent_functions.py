"""A function that loops over tokens or chunks becomes one op, if it is the formula throughout."""

import math

import pytest
import recurrences
import torch
from compiled import Compiled, assert_same_function, check
from recurrences import by_chunk, by_token, delta_inputs, delta_step, scan, scan_inputs
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from ntcompile._compat.frames import interceptor
from ntcompile.backend import tracing

DELTA, SCAN = "gated_delta_rule", "selective_scan"


def heads_first(tokens, dtype):
    *operands, state = delta_inputs(2, tokens, 3, dtype=dtype)
    return *(x.transpose(1, 2).contiguous() for x in operands), state


@pytest.mark.parametrize(
    ("function", "inputs", "dim", "name"),
    [
        (by_token, lambda tokens, dtype: delta_inputs(2, tokens, 3, dtype=dtype), 1, DELTA),
        (by_chunk, heads_first, 2, DELTA),
        (scan, scan_inputs, 1, SCAN),
    ],
)
def test_one_graph_serves_all_lengths(function, inputs, dim, name):
    run, backend = InstructionTranslatorBase.run, Compiled()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    first = inputs(2, torch.bfloat16)
    for tensor in (x for x in first[:-1] if x.ndim > 1):
        torch._dynamo.mark_dynamic(tensor, dim)
    with torch.no_grad():
        compiled(*first)
    for tokens in (3, 70):
        assert_same_function(compiled, function, *inputs(tokens, torch.bfloat16))
    assert (backend.compiles, backend.report.fused) == (1, {name: 1}), backend.reasons
    assert InstructionTranslatorBase.run is run


def looping(change):
    """`change` gets each new state, with the token and the number of tokens."""

    def function(q, k, v, g, beta, state):
        output = torch.zeros_like(v)
        for t in range(q.shape[1]):
            output[:, t], state = delta_step(q[:, t], k[:, t], v[:, t], g[:, t], beta[:, t], state)
            state = change(state, t, q.shape[1])
        return output, state

    return function


def counting(q, k, v, g, beta, state):
    output, count = torch.zeros_like(v), 0
    for t in range(q.shape[1]):
        output[:, t], state = delta_step(q[:, t], k[:, t], v[:, t], g[:, t], beta[:, t], state)
        state = state if (count := count + 1) < 900 else state * 0
    return output, state


def truncating(q, k, v, g, beta, state):
    output, g = torch.zeros_like(v), g.clone()
    g[:, 900:] = 0
    for t in range(q.shape[1]):
        output[:, t], state = delta_step(q[:, t], k[:, t], v[:, t], g[:, t], beta[:, t], state)
    return output, state


def optional(q, k, v, g, beta, state, **options):
    output = torch.zeros_like(v)
    for t in range(q.shape[1]):
        output[:, t], state = delta_step(q[:, t], k[:, t], v[:, t], g[:, t], beta[:, t], state)
    return output * (1 + options.get("bend", 0.0) * output), state


_calls = []
UNEVEN, ANOTHER = "some lengths", "another formula"
LOOK_ALIKES = {
    "clamp": (looping(lambda s, *_: s.clamp(-1e6, 1e6)), ANOTHER),
    "soft clamp": (looping(lambda s, *_: (s / 1e9).tanh() * 1e9), "applies `tanh`"),
    "leak": (looping(lambda s, *_: s * (1 - 1e-7)), ANOTHER),
    "cube": (looping(lambda s, *_: s + s**3 * 1e-20), ANOTHER),
    "long": (looping(lambda s, t, n: s * 2 if n > 900 else s), UNEVEN),
    "one length": (looping(lambda s, t, n: s * 2 if n == 900 else s), UNEVEN),
    "one remainder": (looping(lambda s, t, n: s.clamp(max=1e6) if n % 7 == 4 else s), ANOTHER),
    "late token": (looping(lambda s, t, n: s * (1 + t // 900)), UNEVEN),
    "option": (lambda *inputs: optional(*inputs, bend=0.5), ANOTHER),
    "counter": (counting, UNEVEN),
    "slice": (truncating, UNEVEN),
    "batch": (looping(lambda s, *_: s if s.shape[0] < 900 else s * 2), "batch's size"),
    "type": (looping(lambda s, *_: s if s.dtype == torch.float64 else s * 1.001), "on the type"),
    "rounding": (looping(lambda s, *_: s.bfloat16().to(s.dtype)), "another type"),
    "effect": (looping(lambda s, *_: _calls.append(1) or s), "`_calls`"),
}


def recognised(function, *inputs):
    """What the first stage makes of a call."""
    graphs = []
    with tracing({}):
        torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(*inputs)
        reasons = " / ".join(declined.reason for declined in interceptor().declined)
    return "ntcompile.recurrence" in graphs[0].code, reasons


@pytest.mark.parametrize(("function", "reason"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes(function, reason):
    is_replaced, reasons = recognised(function, *delta_inputs(2, 2, 3))
    assert reason in reasons
    assert not is_replaced


def test_the_look_alikes_differ_only_by_their_change():
    assert recognised(looping(lambda s, *_: s), *delta_inputs(2, 2, 3)) == (True, "")


def test_a_changed_helper_is_noticed(monkeypatch):
    def outer(*inputs):
        return by_token(*inputs)

    backend, inputs = Compiled(), delta_inputs(1, 2, 2)
    compiled = torch.compile(outer, backend=backend, fullgraph=True)
    assert_same_function(compiled, outer, *inputs)
    assert backend.report.fused == {DELTA: 1}
    monkeypatch.setattr(recurrences, "wide", lambda x: x.clamp(-0.1, 0.1))
    assert_same_function(compiled, outer, *inputs)


def test_training_is_left_to_inductor():
    inputs = (x.requires_grad_() for x in heads_first(3, torch.float32))
    check(by_chunk, *inputs, fused={}, declined="gradients are on")


def test_the_switch():
    options = {"ntops.disable": [DELTA]}
    check(by_token, *delta_inputs(1, 2, 2), fused={}, declined="names it", options=options)


def test_a_decay_of_zero_and_keys_that_are_alike():
    q, k, v, g, beta, state = delta_inputs(1, 130, 2, dtype=torch.bfloat16)
    g[:, :, 0], g[:, 80, 1] = 0, -math.inf
    inputs = q / 4 + k[:, :1], k / 4 + k[:, :1], v, g, beta, state
    with tracing({}):
        check(by_token, *inputs, fused={DELTA: 1})


def test_a_last_state_of_which_early_tokens_are_all_that_is_left():
    q, k, v, g, beta, state = delta_inputs(1, 130, 1, dtype=torch.bfloat16)
    g[:, 64:], beta[:, 64:] = -0.3, 0
    with tracing({}):
        check(by_token, q, k, v, g, beta, state, fused={DELTA: 1})
