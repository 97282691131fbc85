import importlib
import pickle

import pytest
from processes import ROOT


@pytest.mark.parametrize("benchmark_name", ["end_to_end", "single_kernels"])
def test_every_case_can_be_sent_to_its_processes(benchmark_name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    cases = list(importlib.import_module(benchmark_name).cases())
    received = pickle.loads(pickle.dumps(cases))
    assert len({case.name for case in received}) == len(cases)
    assert all(any(contender.ours for contender in case.contenders) for case in received)
