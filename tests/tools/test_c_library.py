import subprocess

import pytest
import torch
import torch.nn.functional as F
from numerics import assert_within_promise
from processes import ROOT, run
from spellings import ROPES

from ntcompile._compat.ninetoothed_aot import CUDA_HEADERS, driver_folders

REFUSED_CALLS = """
#include <assert.h>
#include <ntcompile.h>

int main(void) {
    static char data[16];
    const ntcompile_dtype built = NTCOMPILE_BFLOAT16, other = NTCOMPILE_FLOAT16;
    assert(ntcompile_silu_mul(0, other, data, data, data, 1, 1) == NTCOMPILE_NOT_BUILT);
    assert(ntcompile_rope(0, built, data, data, data, data, 1, 1, 32) == NTCOMPILE_NOT_BUILT);
    assert(ntcompile_attention(0, built, 128, data, data, data, data, 1, 1, 1, 1, 1, 64, 1, 0) ==
           NTCOMPILE_NOT_BUILT);
    assert(ntcompile_attention(0, built, 0, data, data, data, data, 1, 3, 2, 1, 1, 64, 1, 0) ==
           NTCOMPILE_INVALID_ARGUMENT);
    assert(ntcompile_rms_norm(0, built, data, 0, data, 1, 1, 0) == NTCOMPILE_INVALID_ARGUMENT);
    assert(ntcompile_matmul_nnz(0, built, 0, data, (int64_t *)data, data, data, 0, -1, 1, 1,
                                NTCOMPILE_RELU) == NTCOMPILE_INVALID_ARGUMENT);
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    run("-m", "ntcompile", "build", folder, *([] if torch.cuda.is_available() else ["--arch=90"]))
    return folder


def link(source, library):
    """Without a driver the program still runs, until it calls one."""
    program = library / source.stem
    driver = [flag for folder in driver_folders() for flag in (f"-L{folder}", "-l:libcuda.so.1")]
    flags = driver or ["-Wl,--unresolved-symbols=ignore-all,-z,lazy"]
    paths = [f"-I{library}", f"-I{CUDA_HEADERS}", f"-L{library}", f"-Wl,-rpath,{library}"]
    subprocess.run(["cc", source, *paths, "-lntcompile", *flags, "-o", program], check=True)
    return program


def test_the_library_and_the_example(library, tmp_path):
    assert sorted(file.name for file in library.iterdir()) == ["libntcompile.so", "ntcompile.h"]
    (tmp_path / "refused.c").write_text(REFUSED_CALLS)
    assert subprocess.run([link(tmp_path / "refused.c", library)]).returncode == 0
    example = link(ROOT / "examples/call_from_c.c", library)
    if torch.cuda.is_available():
        subprocess.run([example, tmp_path], check=True)
        compare_with_pytorch(tmp_path)


def compare_with_pytorch(folder):
    def saved(name, dtype=torch.bfloat16):
        return torch.frombuffer(bytearray((folder / name).read_bytes()), dtype=dtype).cuda()

    def expected(x, y, z):
        def first(tensor, *shape):
            return tensor[: torch.Size(shape).numel()].view(shape)

        q, k, v = first(x, 1, 4, 100, 64), first(y, 1, 2, 100, 64), first(z, 1, 2, 100, 64)
        return {
            "rms_norm": F.rms_norm(x.view(100, 256), (256,), y[:256], 1e-6),
            "silu_mul": F.silu(x) * y,
            "rope": ROPES["halves"](x.view(100, 4, 64), first(y, 100, 1, 64), first(z, 100, 1, 64)),
            "attention": F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
            "matmul_nnz": torch.addmm(z[:70], x.view(100, 256), first(y, 256, 70)).relu(),
        }

    inputs = [saved(name) for name in "xyz"]
    exact = expected(*(tensor.double() for tensor in inputs))
    for name, eager in expected(*inputs).items():
        assert_within_promise(saved(name).view(eager.shape), eager, exact[name])
    counts = saved("matmul_nnz").view(100, 70).count_nonzero(0)
    assert torch.equal(saved("counts", torch.int64), counts)
