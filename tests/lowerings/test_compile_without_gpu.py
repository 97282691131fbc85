import json

import pytest
from processes import ROOT, run

# One call for each kernel, and those that ask for the most shared memory.
CALLS = [
    "rms_norm-residual:bfloat16",
    "gate-clamped:float16",
    "rope-interleaved:float32",
    "matmul_nnz-relu:float32",
    "matmul_nnz-large_linear:bfloat16",
    "linear-qkv_1:bfloat16",
    "linear-gated_32:float16",
    "block_mask-minimum:float32",
    "attention-window_130:bfloat16",
    "attention-head_256_130:float16",
    "attention_backward-bool:bfloat16",
    "cached_attention-normed:bfloat16",
]
PORTABLE = {
    "rms_norm",
    "gate",
    "rope",
    "matmul_nnz",
    "linear",
    "classify_block_mask",
    "list_block_mask",
    "attention",
    "attention_query_grad",
    "attention_key_grad",
    "decode_attention",
    "attention_merge",
}
HOPPER_ONLY = {"matmul_nnz_persistent"}
HOPPER_FEATURES = {"wgmma", "cp.async.bulk.tensor", "griddepcontrol"}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    printed, _ = run(ROOT / "tests/compile_kernels.py", capability, *CALLS, TRITON_INTERPRET=None)
    kernels = [json.loads(line) for line in printed.splitlines()]
    names = {kernel["kernel"].removeprefix("ntops_") for kernel in kernels}
    features = {feature for kernel in kernels for feature in kernel["uses"]}
    assert [kernel for kernel in kernels if not kernel["fits"]] == []
    assert ".f64" not in features
    streaming = {kernel["kernel"] for kernel in kernels if "evict_first" in kernel["uses"]}
    assert streaming == {"ntops_linear"}
    assert names == PORTABLE | (HOPPER_ONLY if capability == 90 else set())
    assert features & HOPPER_FEATURES == (HOPPER_FEATURES if capability == 90 else set())
