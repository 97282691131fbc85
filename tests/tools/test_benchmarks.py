import copy
import functools
import importlib
import pickle

import pytest
import torch
from compiled import Compiled
from numerics import assert_within_promise
from processes import ROOT
from tiny_models import tiny_model, tokens

from ntcompile.tools.bench import widening
from ntcompile.tools.bench.compare import Case, _error, compare
from ntcompile.tools.bench.contender import EAGER, Contender, Runner, ntops
from ntcompile.tools.bench.jobs import Job, error_of
from ntcompile.tools.bench.workloads import Decode, Generate, Prefill, Train, Workload


@pytest.mark.parametrize("benchmark_name", ["end_to_end", "single_kernels"])
def test_every_case_can_be_sent_to_its_processes(benchmark_name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    cases = list(importlib.import_module(benchmark_name).cases())
    received = pickle.loads(pickle.dumps(cases))
    assert len({case.name for case in received}) == len(cases)
    assert all(any(contender.ours for contender in case.contenders) for case in received)


def test_every_serving_case_has_its_own_name(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    names = [case.name for case in importlib.import_module("serving").cases()]
    assert len(set(names)) == len(names) > 1


@pytest.mark.parametrize("top_p", [None, 0.3])
def test_a_job_with_one_wrong_token_fails_its_check(top_p):
    model, job = tiny_model("llama", pad_token_id=None), Job.uniform(2, 5, 4, top_p)
    prompts = job.prompts(128, turn=0)
    settings = {"do_sample": True, "top_p": top_p, "top_k": 0} if top_p else {}
    ids = torch.tensor(prompts, device=model.device)
    texts = model.generate(ids, max_new_tokens=4, eos_token_id=None, **settings)
    assert error_of(model, job, prompts, texts[:, 5:].tolist()) <= 1
    texts[1, -1] = model(texts[1:, :-1]).logits[0, -1].argmin()
    assert error_of(model, job, prompts, texts[:, 5:].tolist()) > 1


def test_the_timed_path_of_generation_is_checked():
    model, workload = tiny_model("llama", pad_token_id=None), Generate(length=3, new_tokens=2)
    workload.setup(model, None)
    assert workload.outputs()[0].shape == (2, 1, 128)
    generate = workload.generate
    workload.generate = lambda *a, **k: generate(*a, **k) * ("logits_processor" in k)
    with pytest.raises(AssertionError, match="timed call"):
        workload.outputs()


class Product(Workload):
    def step(self):
        return self.model(self.model.weight)


def run_out_of_memory_once(model):
    if not hasattr(model, "tried"):
        model.tried = True
        raise torch.OutOfMemoryError


def double_the_weight(model):
    model.weight = torch.nn.Parameter(2 * model.weight)


@pytest.mark.slow
def test_a_crowded_contender_tries_again_and_a_wrong_one_is_not_timed():
    contenders = [
        Contender("crowded", patch=run_out_of_memory_once),
        Contender("wrong", patch=double_the_weight),
    ]
    case = Case("product", functools.partial(torch.nn.Linear, 8, 8), Product(), contenders)
    ((_, crowded, wrong),) = compare([case], jobs=2)
    assert crowded.milliseconds > 0 and crowded.first_call_s is None
    assert wrong.milliseconds is None and "times what is allowed" in wrong.failure


@torch._functorch.config.patch(force_non_lazy_backward_lowering=False)  # `Train` turns it on.
def test_a_small_gradient_that_is_wrong_is_not_hidden_by_a_large_one():
    model = tiny_model("llama", dtype=torch.bfloat16, num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data.zero_()  # The keys' weight then has no gradient at all.
    attention.k_proj.weight.data.mul_(1e-3)  # And the queries' weight a tiny one.
    eager, eps = Runner(EAGER, Train(batch=1, length=8), model), torch.finfo(torch.bfloat16).eps
    exact, expected = eager.reference(), eager.prepare()["outputs"]
    assert _error(expected, expected, exact, eps) <= 1
    attention.q_proj.weight.register_hook(torch.neg)
    assert _error(eager.prepare()["outputs"], expected, exact, eps) > 1


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_a_huge_model_is_widened_one_module_at_a_time(family, monkeypatch):
    model, ids = tiny_model(family, dtype=torch.bfloat16), tokens(1, 5)
    expected = widening.widened(model)(ids).logits
    monkeypatch.setattr(widening, "MAX_WIDE_BYTES", 0)
    lean = widening.widened(model)
    assert expected.dtype == torch.float32 and torch.equal(lean(ids).logits, expected)
    weight = "model.layers.0.self_attn.q_proj.weight"
    assert lean.get_parameter(weight).data_ptr() == model.get_parameter(weight).data_ptr()


@pytest.mark.parametrize("spelling", ["batched_mm", "grouped_mm"])
@torch.no_grad()
def test_float32_experts_have_a_reference(spelling):
    model = tiny_model("qwen3_moe", dtype=torch.float32, num_hidden_layers=1)
    model.set_experts_implementation(spelling)
    eager = Runner(EAGER, Decode(filled=3, slots=64, checked_steps=2), model)
    torch.testing.assert_close(eager.reference(), eager.prepare()["outputs"])


@pytest.mark.slow
@torch.no_grad()
def test_experts_are_checked_under_one_routing_and_timed_under_their_own():
    model = tiny_model("qwen3_moe", dtype=torch.bfloat16, num_hidden_layers=1)
    model.set_experts_implementation("batched_mm")
    workload, backend = Prefill(length=3), Compiled()
    eager = Runner(EAGER, copy.copy(workload), model)
    (exact,), (expected,) = eager.reference(), eager.prepare()["outputs"]

    model.model.layers[0].mlp.gate.weight.neg_()  # Now it chooses the others.
    facts = Runner(ntops(backend=backend), workload, model).prepare()
    assert_within_promise(facts["outputs"][0].bfloat16(), expected.bfloat16(), exact)
    assert backend.report.fused["experts"] == 2 and backend.report.fusions["experts_router"] == 1
