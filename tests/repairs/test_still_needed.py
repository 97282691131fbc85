"""Without its repair, each bug shows on the versions that are said to have it, and on no other."""

import contextlib
import re
import subprocess
import sys

import pytest
import torch
from passes import test_dynamic_floats
from processes import ROOT
from repairs import test_attention_rewrite
from system import test_backend, test_torch_settings

from ntcompile.repairs import FIXED_BY, attention_rewrite, torch_bugs

# Each thread traces once, and ends.
THREADS = """
import threading, torch

for _ in range(8):
    thread = threading.Thread(target=torch.compile(lambda x: x.sin(), backend="aot_eager"), args=[torch.ones(2)])
    thread.start()
    thread.join()
    torch._dynamo.reset()
"""


def compile_in_threads():
    subprocess.run([sys.executable, "-c", THREADS], check=True, capture_output=True)


def softmax_over_the_queries():
    test_attention_rewrite.run(lambda q, k, v: (q @ k.mT / 3).softmax(-2) @ v, [], False)


def nothing(*_):
    return contextlib.nullcontext()


# For each repair: what stands in for it, a test that then fails, and how.
BUGS = {
    "caching_only_if_sound": (
        nothing,
        test_dynamic_floats.test_a_cached_graph_keeps_no_stale_float,
        "error .* eager's",
    ),
    "allow_compiling_in_any_thread": (nothing, compile_in_threads, "died with"),
    "keeping_write_order": (
        lambda inner_compile: inner_compile,
        test_backend.test_an_input_is_written_after_the_kernel_that_reads_its_old_values,
        "error .* eager's",
    ),
    "saving_no_tuples": (
        nothing,
        lambda: test_torch_settings.test_a_checkpoint_policy_holds_under_a_memory_budget(
            "scaled_dot_product", 1
        ),
        "XXX",
    ),
    "give_assertions_a_value": (
        nothing,
        lambda: test_torch_settings.test_a_training_step("memory_budget"),
        "XXX",
    ),
    "allow_only_where_right": (nothing, softmax_over_the_queries, "not close"),
}
WITHOUT_A_GPU = ("allow_compiling_in_any_thread", "keeping_write_order")


@pytest.mark.parametrize("name", FIXED_BY)
def test_a_bug_shows_until_it_is_fixed(name, monkeypatch):
    if name in WITHOUT_A_GPU and torch.cuda.is_available():
        pytest.skip("it shows only without a GPU")
    stand_in, test, symptom = BUGS[name]
    monkeypatch.setattr(
        torch_bugs if hasattr(torch_bugs, name) else attention_rewrite, name, stand_in
    )
    is_fixed = FIXED_BY[name] is not None and torch.__version__ >= FIXED_BY[name]
    with contextlib.nullcontext() if is_fixed else pytest.raises(Exception, match=symptom):
        test()


def test_a_supported_torch_needs_each_repair():
    oldest = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    oldest = torch.torch_version.TorchVersion(oldest)
    assert [name for name, fixed in FIXED_BY.items() if fixed and oldest >= fixed] == []
