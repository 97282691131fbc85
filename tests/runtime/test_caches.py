"""What one process leaves for the next, and what happens when that is damaged or contended."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import torch
from numerics import randn
from processes import ROOT, finish, run, start

import ntcompile.lowerings  # noqa: F401
from ntcompile.ops import Norm, Normalize

SCRIPT = """
import json, sys, torch, ntcompile
from torch._dynamo.utils import counters

attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
x = torch.randn(1, 2, 9, 16, device="cuda" if torch.cuda.is_available() else "cpu")
hits = []
for options in json.loads(sys.argv[1]):
    torch._dynamo.reset()
    counters.clear()
    compiled = torch.compile(attend, backend="ntops", options=options)
    torch.testing.assert_close(compiled(x), attend(x))
    graph_hits = counters["inductor"]["fxgraph_cache_hit"]
    hits.append(graph_hits + counters["aot_autograd"]["autograd_cache_hit"])
print(json.dumps(hits))
"""


def compile_in(cache, *options, cwd=None):
    folders = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache / "triton"}
    return start("-c", SCRIPT, json.dumps(options), cwd=cwd or cache.parent, **folders)


def hits(process):
    return json.loads(finish(process)[0])


def kernel_files(cache):
    files = [*cache.glob("ntcompile/kernels/*.py"), *cache.glob("triton/*/ntops_*.cubin")]
    return {file: file.stat().st_mtime_ns for file in files}


def test_later_processes(tmp_path):
    cache = tmp_path / "cache"
    descent = {"coordinate_descent_tuning": True}
    for process in [compile_in(cache, {}), compile_in(cache, descent)]:  # Two at once.
        hits(process)
    built = kernel_files(cache)
    assert hits(compile_in(cache, {}, descent, {"ntops.disable": ["rope"]})) == [2, 2, 0]
    assert built and kernel_files(cache) == built

    # A changed source misses, and meets kernel files that were cut short.
    changed = shutil.copytree(ROOT / "ntcompile", tmp_path / "changed/ntcompile")
    with (changed / "ops/norm.py").open("a") as source:
        source.write("# changed\n")
    for file in cache.glob("ntcompile/kernels/*.py"):
        file.write_text(file.read_text()[:100])
    assert hits(compile_in(cache, {}, cwd=changed.parent)) == [0]


def test_threads_build_kernels_at_once():
    calls = [
        Normalize(x=randn(3, width), norm=Norm(eps=1e-6, dtype=torch.float32), order=[0, 1])
        for width in (301, 301, 302, 303)
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(Normalize.run, calls))
    torch.testing.assert_close(results, [call.reference() for call in calls])


DELETING = """
import os, shutil, torch, ntcompile.lowerings
from ntcompile.ops import Norm, Normalize
from ntcompile.runtime import DeviceInfo, Plan, choose

def norm(x):
    return Normalize(x=x, norm=Norm(eps=1e-6, dtype=x.dtype), order=[0, 1])

# One generated kernel, which is compiled again for an input that is not aligned.
data = torch.randn(65, device="cuda" if torch.cuda.is_available() else "cpu")
for x in (data[:64].view(2, 32), data[1:].view(2, 32)):
    choose(DeviceInfo("H100", 90, 132, 232448), norm(x), Plan.compile, force=True)
    shutil.rmtree(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    if x.is_cuda:
        torch.testing.assert_close(norm(x).run(force=True), norm(x).reference())
"""


def test_the_caches_are_deleted_under_a_live_process(tmp_path):
    folders = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "c", "TRITON_CACHE_DIR": tmp_path / "c/triton"}
    run("-c", DELETING, TRITON_INTERPRET=None, **folders)


def test_a_home_that_cannot_be_written(tmp_path):
    (home := tmp_path / "a_file").touch()
    _, errors = run("-c", "import ntcompile.backend", code=1, HOME=home)
    assert "set HOME to a folder that you can write to" in errors.splitlines()[-1]
