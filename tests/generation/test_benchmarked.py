import copy

import pytest
import torch
from numerics import assert_within_promise
from tiny_models import tiny_model

from ntcompile.tools.bench.contender import Contender, Runner, ntops
from ntcompile.tools.bench.workloads import Generate


@pytest.mark.slow
@torch.no_grad()
def test_generated_text_is_checked_in_our_loop_under_one_routing(reports):
    model = tiny_model("qwen3_moe", dtype=torch.bfloat16, num_hidden_layers=1)
    workload = Generate(length=3, new_tokens=2)
    eager = Runner(Contender("eager"), copy.copy(workload), model)
    (exact,), (expected,) = eager.reference(), eager.prepare()["outputs"]
    facts = Runner(ntops(loop={}), workload, model).prepare()
    assert_within_promise(facts["outputs"][0].bfloat16(), expected.bfloat16(), exact)
    assert [compiled.report.fused["experts"] for compiled in reports] == [1] * 4
    assert [compiled.report.fusions["experts_router"] for compiled in reports] == [0, 0, 1, 1]
