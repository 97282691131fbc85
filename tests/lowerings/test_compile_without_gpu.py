import json

import pytest
from compile_kernels import GPUS
from kernel_cases import CASES
from processes import ROOT, run

# One call for each kernel. `--exhaustive` compiles every case in two dtypes.
CALLS = [
    "rms_norm_with_rstd-residual:bfloat16",
    "rms_norm_backward-summed:bfloat16",
    "gate-clamped:float16",
    "rope-interleaved:float32",
    "matmul_nnz-gated:float32",
    "matmul_nnz-large_linear:bfloat16",
    "gemm-qkv_2:bfloat16",
    "gemm-shared_1:bfloat16",
    "gemm-adapted_32:float16",
    "gemm-gated_70:bfloat16",
    "gemm-fp8_blocks_1:bfloat16",
    "gemm-tile_packed_wide_5:bfloat16",
    "gemm-words_rounds:float16",
    "gathered_normed:bfloat16",
    "gathered_update_written_out:bfloat16",
    "dequantize-nibbles:float16",
    "packed_gemm-nvfp4_40:float16",
    "round_input-int8_rows:float32",
    "experts-gated_1:bfloat16",
    "routed_experts-tokens_1:bfloat16",
    "experts-alternating_short_tile:bfloat16",
    "route-softmax:bfloat16",
    "block_mask-minimum:float32",
    "block_mask-one_query:float32",
    "paged_prompt-long:float16",
    "attention-window_130:bfloat16",
    "attention-long_96:bfloat16",
    "attention_backward-everything:bfloat16",
    "attention-dropout_130:float16",
    "cross_entropy-capped:bfloat16",
    "skip_zeros-one_row:bfloat16",
    "cached_attention-rolling:bfloat16",
    "cached_attention-several:bfloat16",
    "paged_attention-single_slots:bfloat16",
    "paged_attention-chunk:bfloat16",
    "latent_attention-rows:bfloat16",
    "conv-long:bfloat16",
    "recurrence-delta_drafts:bfloat16",
    "recurrence-delta_prompt:bfloat16",
    "sample-odd:bfloat16",
    "checksum-words:float32",
]
PORTABLE = {
    "gathered_gemm",
    "rms_norm",
    "rms_norm_backward",
    "column_sum",
    "gate",
    "rope",
    "matmul_nnz",
    "gemm",
    "gemm_epilogue",
    "round",
    "dequantize",
    "experts_up",
    "experts_down",
    "group_by_expert",
    "grouped_matmul",
    "combine_experts",
    "route",
    "cross_entropy",
    "skip_zeros",
    "add_splits",
    "classify_block_mask",
    "list_block_mask",
    "step_block_mask",
    "attention",
    "attention_query_grad",
    "attention_key_grad",
    "decode_attention",
    "attention_merge",
    "append_tokens",
    "head_matmul",
    "roll_cache",
    "causal_conv",
    "stash_states",
    "recurrent_step",
    "prepare_chunks",
    "carry_state",
    "gated_norm",
    "summarise_scores",
    "choose_token",
    "checksum",
}
STREAMING = {"gemm", "dequantize", "experts_up", "experts_down", "checksum"}
OWN = {
    90: {
        "matmul_nnz_persistent",
        "long_attention",
        "gather_pages",
        "pair_block_mask",
        "gemm_split",
    },
    120: {"matmul_nnz_persistent"},
}
FEATURES = {
    90: {"wgmma", "cp.async.bulk.tensor", "griddepcontrol"},
    100: {"griddepcontrol"},
    120: {"cp.async.bulk.tensor", "griddepcontrol"},
}


def compiled(archs, calls):
    """The kernels of each call's first NineToothed candidate that fits."""
    script = ROOT / "tests/compile_kernels.py"
    printed, _ = run(script, ",".join(map(str, archs)), *calls, TRITON_INTERPRET=None)
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert [kernel for kernel in kernels if kernel["lost"] or not kernel["fits"]] == []
    return kernels


def pytest_generate_tests(metafunc):
    """A process takes as long to start as to compile for one GPU, so the sample shares them.

    It leaves out sm_80, which runs sm_86's code with more shared memory.
    """
    if "archs" not in metafunc.fixturenames:
        return
    settings = [([86, 89], CALLS), ([100, 120], CALLS), ([90], CALLS)]
    if metafunc.config.getoption("exhaustive"):
        calls = [f"{case}:{dtype}" for case in CASES for dtype in ("bfloat16", "float32")]
        settings = [([arch], CALLS + calls[i::4]) for arch in GPUS for i in range(4)]
    ids = ["-".join(map(str, archs)) for archs, _ in settings]
    metafunc.parametrize(("archs", "calls"), settings, ids=ids)


def test_every_kernel_compiles_and_fits(archs, calls):
    everything = compiled(archs, calls)
    for arch in archs:
        kernels = [kernel for kernel in everything if kernel["arch"] == arch]
        names = {kernel["kernel"].removeprefix("ntops_") for kernel in kernels}
        features = {feature for kernel in kernels for feature in kernel["uses"]}
        assert names == PORTABLE | OWN.get(arch, set())
        assert features & {*FEATURES[90], ".f64"} == FEATURES.get(arch, set())
        streaming = {kernel["kernel"] for kernel in kernels if "evict_first" in kernel["uses"]}
        assert {name.removeprefix("ntops_") for name in streaming} - {"gemm_split"} == STREAMING
        # A small change to this loop's scales makes Triton give up its pipeline, with no warning.
        *_, product = (
            kernel for kernel in kernels if kernel["case"] == "gemm-tile_packed_wide_5:bfloat16"
        )
        assert "cp.async.cg" in product["uses"]


def test_tiles_that_overflow_give_way_to_smaller_ones():
    kernels = compiled([86], ["attention-wide_keys_130:float16", "attention-head_256_3:float32"])
    assert kernels[0]["rank"] > 0 and len(kernels) == 3


@pytest.mark.slow
def test_wide_keys_take_short_chunks_whose_descriptors_are_whole():
    kernels = compiled(
        [90], [f"recurrence-{name}_wide_keys:bfloat16" for name in ("delta", "scan")]
    )
    assert {kernel["rank"] for kernel in kernels} == {2}
