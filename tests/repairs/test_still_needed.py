"""Without its repair, each bug shows on the versions that are said to have it, and on no other."""

import contextlib
import importlib.metadata
import re
import subprocess
import sys

import numpy
import pytest
import torch
from kernel_cases import CASES
from packaging.version import Version
from passes import test_dynamic_floats
from processes import ROOT
from repairs import test_attention_rewrite
from system import test_backend, test_torch_settings

from ntcompile.repairs import FIXED_BY, attention_rewrite, torch_bugs, triton_bugs

# Each thread traces once, and ends.
THREADS = """
import threading, torch

for _ in range(8):
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    thread = threading.Thread(target=compiled, args=[torch.ones(2)])
    thread.start()
    thread.join()
    torch._dynamo.reset()
"""


def compile_in_threads():
    subprocess.run([sys.executable, "-c", THREADS], check=True, capture_output=True)


def softmax_over_the_queries():
    test_attention_rewrite.run(lambda q, k, v: (q @ k.mT / 3).softmax(-2) @ v, [], False)


def loop_over_a_run_time_length():
    if Version(numpy.__version__) < Version("2.4"):
        pytest.skip("an older NumPy only warns")
    CASES["matmul_nnz-gated"](torch.float32).run(force=True)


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
    "restoring_dynamos_settings": (
        nothing,
        # Around the whole test, the repair only keeps the patches from later tests.
        torch_bugs.restoring_dynamos_settings()(
            test_torch_settings.test_steps_that_are_traced_at_once_leave_dynamos_settings_alone
        ),
        "a patch has stayed",
    ),
    "saving_no_tuples": (
        nothing,
        lambda: test_torch_settings.test_a_checkpoint_policy_holds_under_a_memory_budget(
            "scaled_dot_product", 1
        ),
        "'list' object has no attribute 'untyped_storage'|to be Tensors, got .*'list'",
    ),
    "give_assertions_a_value": (
        nothing,
        lambda: test_torch_settings.test_a_training_step("memory_budget"),
        "_assert_async didn't have `val` metadata",
    ),
    "allow_only_where_right": (nothing, softmax_over_the_queries, "not close"),
    "specialise_overlooked": (
        lambda _, floats: floats,
        lambda: (
            test_dynamic_floats.test_a_setting_that_a_subgraph_reads_is_a_constant_until_it_changes(
                "checkpointed", 1
            )
        ),
        "Excessive RestartAnalysis",
    ),
    "with_run_time_loop_bounds": (nothing, loop_over_a_run_time_length, "0-dimensional arrays"),
}
WITHOUT_A_GPU = (
    "allow_compiling_in_any_thread",
    "keeping_write_order",
    "with_run_time_loop_bounds",
)


def has_the_fix(name, version_of):
    project, fixed_by = FIXED_BY[name]
    return fixed_by is not None and Version(version_of(project)) >= Version(fixed_by)


@pytest.mark.parametrize("name", FIXED_BY)
def test_a_bug_shows_until_it_is_fixed(name, monkeypatch):
    if name in WITHOUT_A_GPU and torch.cuda.is_available():
        pytest.skip("it shows only without a GPU")
    stand_in, test, symptom = BUGS[name]
    (module,) = (m for m in (attention_rewrite, torch_bugs, triton_bugs) if hasattr(m, name))
    monkeypatch.setattr(module, name, stand_in)
    is_fixed = has_the_fix(name, importlib.metadata.version)
    with contextlib.nullcontext() if is_fixed else pytest.raises(Exception, match=symptom):
        test()


def test_a_supported_release_needs_each_repair():
    oldest = dict(re.findall(r'"(\w+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text()))
    assert [name for name in FIXED_BY if has_the_fix(name, oldest.get)] == []
