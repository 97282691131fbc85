"""A model that transformers has sharded. The cases for two ranks are in `two_ranks.py`."""

import copy
import os
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compiled import Compiled
from generating import GREEDY
from numerics import DEVICE, randn
from processes import ROOT, run
from sharding import Replays, assert_fused
from tiny_models import tiny_model, tokens
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.tensor import init_device_mesh
from transformers.distributed.tensor_parallel import (
    ALL_PARALLEL_STYLES,
    replace_layer_number_by_wildcard,
)

import ntcompile
from ntcompile.generation import graphs, link

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": 1, "OMP_NUM_THREADS": 1}


def on_two_ranks(folder, cases, **environment):
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", str(ROOT))])
    script = Path(__file__).with_name("two_ranks.py")
    printed, _ = run(script, folder, *cases.split(), PYTHONPATH=path, **LOOPBACK, **environment)
    print(printed)
    assert all(f"rank 0 passed {case}" in printed for case in cases.split())


def test_two_ranks(tmp_path):
    cases = """fused_steps requests_of_all_kinds experts generators_that_differ
    callbacks_that_differ memory_that_differs what_one_rank_has_kept bits_that_differ
    one_rank_that_cannot_be_served calls_that_differ a_rank_that_raises a_rank_that_is_killed"""
    on_two_ranks(tmp_path, cases, **ON_THE_CPU)


@pytest.mark.slow
def test_two_ranks_on_other_models(tmp_path):
    cases = """other_families changes_to_the_model random_requests fused_experts
    a_graph_that_one_rank_has_saved"""
    on_two_ranks(tmp_path, cases, **ON_THE_CPU)


@pytest.mark.gpu
def test_two_ranks_of_nccl_that_share_the_gpu(tmp_path):
    cases = "traced_steps generators_that_differ memory_that_differs traced_steps"
    on_two_ranks(tmp_path, cases, NCCL_NET="Socket", NCCL_DEBUG="WARN")


def sharded_over_one_rank(model):
    """`from_pretrained` would leave it whole."""
    mesh = init_device_mesh(DEVICE, (1,))
    for name, module in model.named_modules():
        if style := model.tp_plan.get(replace_layer_number_by_wildcard(name)):
            ALL_PARALLEL_STYLES[style].shard_param(module, "weight", mesh)
            ALL_PARALLEL_STYLES[style].install_forward(module, mesh)
    return model


@pytest.fixture
def one_rank(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    name = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_residual_joins_the_norm_after_any_all_reduce(one_rank):
    def layer(x, residual, weight):
        total = residual + all_reduce(x, "sum", dist.group.WORLD)
        return F.linear(F.rms_norm(total, (32,), eps=1e-6), weight), total

    inputs, backend = (randn(1, 32), randn(1, 32), randn(16, 32)), Compiled()
    torch.testing.assert_close(torch.compile(layer, backend=backend)(*inputs), layer(*inputs))
    assert backend.calls["ntcompile.gemm"] == 1
    assert not (backend.calls["aten.add"] or backend.norms)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:ntcompile launches each step from the host")
def test_nccl_is_replayed(one_rank, reports, monkeypatch):
    """Only NCCL writes the gathered logits, so a replay without it would repeat a token."""
    whole, ids = tiny_model("llama"), tokens(1, 9)
    model, settings = sharded_over_one_rank(copy.deepcopy(whole)), GREEDY | {"max_new_tokens": 6}
    monkeypatch.setattr(graphs, "recorder_for", replays := Replays())
    expected = whole.generate(ids, **settings).tolist()
    assert len(set(expected[0][-4:])) > 1
    for _ in range(2):
        assert ntcompile.generate(model, ids, **settings).tolist() == expected
        print("replays of each graph:", replays.counts)
    assert replays.counts == [9, 1]
    assert_fused(reports[-1])
    with mock.patch.object(link.Link, "_run", side_effect=AssertionError("not in a graph")):
        assert ntcompile.generate(model, ids, **settings).tolist() == expected

    # A failure ends NCCL, and the next call starts it again.
    before = {thread for thread in threading.enumerate() if thread.name == "ntcompile"}
    replays.graphs[0].side_effect = [None, None, KeyError("in mid-text")]
    with pytest.raises(KeyError, match="in mid-text"):
        ntcompile.generate(model, ids, **settings)
    assert before and not all(thread.is_alive() for thread in before)
    assert ntcompile.generate(model, ids, **settings).tolist() == expected
