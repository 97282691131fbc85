"""Other processes build a graph's kernels, and this one then builds none."""

from processes import run

SCRIPT = """
import sys, time, sympy, torch, ntcompile.lowerings
from ntcompile._compat import triton, workers
from ntcompile.ops import Norm, Normalize
from ntcompile.runtime import DeviceInfo, Kernel, Plan, ahead, cache, choose

def template(dtype):
    x = ahead.Layout((sympy.Symbol("rows"), 96), (96, 1), 0, dtype)
    call = Normalize(x=x, norm=Norm(eps=1e-6, dtype=dtype), order=[0, 1])
    return ahead.Template(call, DeviceInfo("H100", 90, 132, 232448), force=True)

workers.submit(int).result()
while not workers.are_ready():
    time.sleep(0.1)
now, later = template(torch.float16), template(torch.bfloat16)
ahead.build_now([now], {"rows": [5]})
ahead.wait()
ahead._SLICE_SECONDS = 0
ahead.build_later([later], {"rows": [1, 5, 16]})
while ahead._waiting or ahead._running:
    time.sleep(0.1)

Kernel.arranged = triton.compile_function = lambda *_: sys.exit("it was built again")
for built, rows in [(now, 5), (later, 1), (later, 7), (later, 32)]:
    plan, (binary,) = choose(built.gpu, built.at([rows]), Plan.compile, force=True)
    assert "ntops_rms_norm" in binary.asm["ptx"] and binary.kernel
ahead._submitted.clear()
ahead.build_later([later], {"rows": [1, 5, 16]})
assert not ahead._waiting
"""


def test_kernels_are_built_by_workers(tmp_path):
    folders = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TRITON_CACHE_DIR": None}
    run("-c", SCRIPT, TRITON_INTERPRET=None, TORCHINDUCTOR_COMPILE_THREADS=2, **folders)
