import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers
from compiled import Compiled
from kernel_cases import CASES
from numerics import DTYPES, randn
from tiny_models import tiny_model, tokens

import ntcompile
from ntcompile._compat.transformers import cache_argument
from ntcompile.lowerings import activation
from ntcompile.ops import GatedActivation
from ntcompile.runtime import LOWERINGS

VERIFY = {"ntops.verify": True}


def test_a_planted_wrong_kernel_is_caught(monkeypatch):
    def wrong(gpu, call, outputs):
        return activation.lower(gpu, dataclasses.replace(call, slope=1.1), outputs)

    monkeypatch.setitem(LOWERINGS, GatedActivation, wrong)
    compiled = torch.compile(lambda g, u: F.silu(g) * u, backend="ntops", options=VERIFY)
    with pytest.raises(ntcompile.VerificationError) as caught:
        compiled(randn(3, 37), randn(3, 37))
    for part in ("ntcompile::gated_activation", f"{__file__}:", "[3, 37]", "largest error"):
        assert part in str(caught.value)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "case",
    ["matmul_nnz-relu_squared", "attention-minimum_3", "attention-nan_rows_3", "gemm-gated_5"],
)
def test_right_kernels_pass(case, dtype):
    call = CASES[case](dtype)
    torch.testing.assert_close(call.run(verify="here"), call.run(), rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_a_verified_decode_step_changes_the_cache_as_a_plain_one_does():
    model, prompt = tiny_model("llama", dtype=torch.bfloat16), tokens(1, 6)

    def step(options):
        cache = transformers.StaticCache(model.config, max_cache_len=200)
        model(prompt, **cache_argument(model, cache))
        compiled = torch.compile(model, backend=Compiled(), options=options)
        logits = compiled(prompt[:, :1], **cache_argument(model, cache)).logits
        return logits, [(x.keys, x.values, x.cumulative_length) for x in cache.layers]

    torch.testing.assert_close(step(VERIFY), step({}), rtol=0, atol=0)
