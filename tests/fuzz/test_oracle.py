"""Plant faults in eager's results, and pass those off as the two compilers'."""

import functools
import math
from collections import Counter

import pytest
import torch
from numerics import DEVICE

from fuzz import runs
from fuzz.compare import (
    EAGER_CRASHED,
    FAILED,
    LIMITED,
    PASSED,
    UPSTREAM,
    check,
    excuses_too_many,
)
from fuzz.differences import WARNED, differences
from fuzz.mutations import generate
from fuzz.program import Program, results
from fuzz.reference import Reference
from fuzz.runs import Raised, Run

OUTPUT, INPUT, GRADIENT = (f"[0]['{role}'][0]" for role in ("output", "input", "gradient"))
QKV = {name: f"randn({seed}, 1, 2, 8, 16)" for seed, name in enumerate("qkv")}
ATTENTION = Program(
    inputs=QKV,
    body=["t = F.scaled_dot_product_attention(q, k, v, is_causal=True)"],
    outputs=["t"],
    trained=["q"],
)
SQUARE = Program(inputs={"x": "randn(0, 4, 8)"}, body=["t = x * x"], outputs=["t"])
EXPANDED = SQUARE.but(body=["e = x[None].expand(2, 4, 8)", "e[..., :1].zero_()", "t = x * x"])
SECOND_DERIVATIVE = SQUARE.but(
    body=["y = x * x", "t = torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]"],
    trained=["x"],
)
LATE_WRITES = SQUARE.but(
    inputs={"x": "randn(0, 4, 8)", "y": "randn(1, 4, 8)"},
    body=["t = (x + y).sin()"],
    trained=["x"],
    after=["x.detach().fill_(1)", "y.detach().fill_(1)"],
)
REFUSAL = Raised("RuntimeError", "it does not currently support double backward", "backward")
OVERWRITTEN = Raised("RuntimeError", "it has been modified by an inplace operation", "backward")


def _in_eager(program, codegen=False, faults=()):
    module = program.load()
    run = Run(results(module, module.f), graphs=1, made=Counter(attention=1))
    for fault in faults:
        fault(run, program)
    return run


@pytest.fixture
def judge(monkeypatch):
    def judge(program, ours=(), inductor=()):
        monkeypatch.setattr(runs, "under_ntops", functools.partial(_in_eager, faults=ours))
        monkeypatch.setattr(runs, "under_inductor", functools.partial(_in_eager, faults=inductor))
        verdict = check(program)
        return verdict.status, verdict.kind

    return judge


def changing(label, change):
    def fault(run, _):
        tensor = run.tensors[label]
        run.tensors[label] = change(tensor.detach()).requires_grad_(tensor.requires_grad)

    return fault


def adding(error, label=OUTPUT):
    return changing(label, lambda tensor: tensor + error)


def setting(**fields):
    return lambda run, _: vars(run).update(fields)


def raising(error):
    return setting(raised=error, tensors={})


def only_with(text, fault):
    return lambda run, program: text in program.source and fault(run, program)


def copying_from(other):
    return lambda run, _: run.tensors.update(_in_eager(other).tensors)


def test_eager_passes(judge):
    for program in (ATTENTION, EXPANDED, SECOND_DERIVATIVE, LATE_WRITES):
        assert judge(program) == (PASSED, "")


@pytest.mark.skipif(DEVICE == "cuda", reason="a mutated index may end the GPU's context")
@pytest.mark.slow
def test_an_error_of_a_twentieth_is_noticed_in_random_programs():
    noticed = []
    for seed in range(200):
        reference = Reference(program := generate(seed))
        for label, eager in reference.eager.items():
            is_result = "input" not in label and eager.is_floating_point()
            if is_result and eager.nan_to_num(0, 0, 0).any():
                run = _in_eager(program, faults=[changing(label, lambda tensor: tensor * 1.05)])
                found = differences(run, reference)
                noticed.append(any("values" in d.kind and not d.limit for d in found))
    # Eager itself is rarely so far off, as where its terms cancel.
    assert len(noticed) > 400 and sum(noticed) >= 0.98 * len(noticed)


@pytest.mark.parametrize("label", [OUTPUT, GRADIENT])
@pytest.mark.parametrize(
    ("dtype", "factor"), [("float32", 1.00001), ("float16", 1.005), ("bfloat16", 1.04)]
)
def test_a_few_roundings_too_many_fail_however_small_the_values(judge, label, dtype, factor):
    small = ATTENTION.but(dtype=dtype, body=[*ATTENTION.body, "t = t / 8"])
    status, kind = judge(small, [changing(label, lambda tensor: tensor * factor)])
    assert status == FAILED and kind.endswith("values")


def _one_element(value):
    def change(tensor):
        (changed := tensor.clone())[torch.unravel_index(torch.tensor(5), tensor.shape)] = value
        return changed

    return change


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("output values", changing(OUTPUT, _one_element(0))),
        ("output values", changing(OUTPUT, _one_element(math.nan))),
        ("input values", changing(INPUT, _one_element(0))),
        ("output shape", changing(OUTPUT, lambda tensor: tensor[0])),
        ("output dtype", changing(OUTPUT, torch.Tensor.double)),
        ("gradient strides", changing(GRADIENT, lambda tensor: tensor.mT.contiguous().mT)),
        ("output aliasing", lambda run, _: run.tensors.update({INPUT: run.tensors[OUTPUT]})),
        ("output requires_grad", lambda run, _: run.tensors[OUTPUT].detach_()),
        ("gradient missing", lambda run, _: run.tensors.pop(GRADIENT)),
        ("raises", raising(OVERWRITTEN)),
        (WARNED, setting(confessions=["its rule raised"])),
    ],
)
def test_a_fault_that_no_listed_bug_explains_fails_though_inductor_shares_it(judge, kind, fault):
    assert judge(ATTENTION, [fault], [fault]) == (FAILED, kind)


def test_more_graphs_than_inductors_fail(judge):
    program, recompiles = SQUARE.but(calls=2), setting(graphs=2)
    assert judge(program, [recompiles]) == (FAILED, "more graphs")
    assert judge(program, [recompiles], [recompiles]) == (PASSED, "")


@pytest.mark.parametrize(
    ("ours", "inductors", "status"),
    [(0.02, 0.02, UPSTREAM), (1e9, 0.02, FAILED), (-0.02, 0.02, FAILED), (0.02, 0, FAILED)],
)
def test_a_listed_bug_excuses_only_a_like_error(judge, ours, inductors, status):
    faults = ([only_with("zero_", adding(error))] for error in (ours, inductors))
    assert judge(EXPANDED, *faults)[0] == status


def test_an_error_that_outlives_the_trigger_fails(judge):
    assert judge(EXPANDED, [adding(0.02)], [adding(0.02)]) == (FAILED, "output values")


@pytest.mark.parametrize(
    ("faults", "verdict"),
    [
        (
            [only_with("create_graph", raising(REFUSAL))],
            (UPSTREAM, "there is no second derivative"),
        ),
        ([only_with("create_graph", raising(OVERWRITTEN))], (FAILED, "raises")),
        ([only_with("create_graph", adding(1, GRADIENT))], (FAILED, "gradient values")),
        ([adding(1), only_with("create_graph", raising(REFUSAL))], (FAILED, "output values")),
        ([setting(confessions=["its rule raised"]), raising(REFUSAL)], (FAILED, WARNED)),
    ],
)
def test_a_refused_second_derivative_excuses_nothing_else(judge, faults, verdict):
    refuses = only_with("create_graph", raising(REFUSAL))
    assert judge(SECOND_DERIVATIVE, faults, [refuses]) == verdict


def test_a_write_that_stops_inductor_excuses_no_other_write(judge):
    at_x, at_y = (only_with(write, raising(OVERWRITTEN)) for write in LATE_WRITES.after)
    assert judge(LATE_WRITES, [at_x], [at_x])[0] == UPSTREAM
    assert judge(LATE_WRITES, [at_x, at_y], [at_x]) == (FAILED, "raises")


def test_a_bug_that_stops_only_inductor_does_not_hide_its_like_error(judge):
    program = EXPANDED.but(before=["torch._dynamo.mark_dynamic(x, 0)"])
    refuses = only_with("mark_dynamic", raising(Raised("ConstraintViolationError", "", "guards")))
    small, large = (only_with("zero_", adding(error)) for error in (0.02, 1))
    assert judge(program, [small], [small, refuses])[0] == UPSTREAM
    assert judge(program, [large], [small, refuses]) == (FAILED, "output values")


def test_a_range_that_inductor_refuses_excuses_no_other_range(judge):
    def refusing(*dims):
        sizes = ", ".join(f"L['x'].size()[{dim}]" for dim in dims)
        error = Raised("ConstraintViolationError", f"Constraints violated ({sizes})!", "guards")
        return [only_with("mark_dynamic", raising(error))]

    program = SQUARE.but(before=["torch._dynamo.mark_dynamic(x, [0, 1])"])
    assert judge(program, refusing(0), refusing(0, 1))[0] == UPSTREAM
    assert judge(program, refusing(0, 1), refusing(0)) == (FAILED, "raises")


@pytest.mark.parametrize("ending", ["t = t.clone()", "t = t.nan_to_num()"])
def test_a_nan_may_go_unread_only_by_the_queries_that_cannot_see_it(judge, ending):
    clean = ATTENTION.but(body=[*ATTENTION.body, ending], trained=[])
    program = clean.but(before=["poison(v[..., -1, :], math.nan)"])

    def unread_by(queries):
        def fault(run, _):
            run.tensors[OUTPUT][..., :queries, :] = _in_eager(clean).tensors[OUTPUT][
                ..., :queries, :
            ]

        return fault

    assert judge(program, [unread_by(7)]) == (LIMITED, "unread values")
    assert judge(program, [unread_by(8)]) == (FAILED, "output values")
    assert judge(program, [unread_by(7), adding(0.01)]) == (FAILED, "output values")


def test_an_infinity_keeps_its_sign(judge):
    program = SQUARE.but(before=["poison(x[0], math.inf)"])
    flipped = changing(OUTPUT, lambda tensor: tensor.where(tensor.isfinite(), -tensor))
    assert judge(program, [flipped]) == (FAILED, "output values")


def test_tied_scores_excuse_only_another_choice(judge):
    program = SQUARE.but(body=["t = x[0][(x * 0).topk(2)[1]]"])
    first_two = changing(OUTPUT, lambda _: program.values()["x"][0, :2].repeat(4, 1))
    assert judge(program, [first_two])[0] in (PASSED, LIMITED)
    assert judge(program, [adding(0.01)]) == (FAILED, "output values")


def test_a_checkpoint_that_writes_twice_excuses_only_one_write(judge):
    once = LATE_WRITES.but(body=["y.mul_(2)", "t = (x + y).sin()"], after=[])
    program = once.but(checkpoint="use_reentrant=False")
    assert judge(program, [copying_from(once)]) == (LIMITED, "a checkpoint whose inputs change")
    assert judge(program, [copying_from(once), adding(0.01, GRADIENT)])[0] == FAILED


def test_a_write_to_a_cast_does_not_count_as_eagers_error(judge):
    program = SQUARE.but(dtype="bfloat16", body=["x.to(WIDE).mul_(2)", "t = x * x"])
    assert judge(program, [changing(OUTPUT, lambda tensor: tensor * 1.05)])[0] == FAILED


@pytest.mark.parametrize("status", [UPSTREAM, LIMITED, EAGER_CRASHED])
def test_the_excused_share_is_capped(status):
    assert not excuses_too_many(Counter({PASSED: 1950, status: 50}))
    assert excuses_too_many(Counter({PASSED: 1900, status: 100}))
