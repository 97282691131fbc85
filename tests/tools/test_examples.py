import re

import pytest
import tokenizers
import transformers
from numerics import DEVICE
from processes import ROOT, run
from tiny_models import SIZES, tiny_model

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_generate(tmp_path):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(SIZES["vocab_size"])}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    printed, progress = run(EXAMPLES / "generate.py", tmp_path, "--prompt=w5 w6 w7", "--tokens=3")
    assert "compiling the decode step" in progress and "the first 3 of 3" in printed


def test_custom_pattern():
    printed, _ = run(EXAMPLES / "custom_pattern.py")
    assert re.search(r"squared_relu_gate +\| 1", printed) and "agrees with eager" in printed


@pytest.mark.slow
def test_column_sparsity(tmp_path):
    plot = tmp_path / "plot.png"
    printed, _ = run(EXAMPLES / "column_sparsity.py", "--steps=80", "--plot", plot)
    first, *_, last = map(float, re.findall(r"L0 ([\d.]+)", printed))
    assert "'matmul_nnz': 1, 'further_count': 1" in printed and last < first / 2
    assert "'linear_skip_zeros': 1" in printed and plot.stat().st_size


@pytest.mark.slow
def test_finetune():
    printed, _ = run(EXAMPLES / "finetune.py", "--tiny", "--steps=3")
    losses = [
        tuple(map(float, pair)) for pair in re.findall(r"([\d.]+) in eager, ([\d.]+)", printed)
    ]
    eager, ours = zip(*losses)
    assert "'attention': 1" in printed and ours[-1] < ours[0]
    assert ours == pytest.approx(eager, rel=1e-2 if DEVICE == "cuda" else 1e-4)
    assert ("'linear_cross_entropy': 1" in printed) == (DEVICE == "cpu")  # Its logits are small.


@pytest.mark.slow
def test_two_gloo_processes():
    launch = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    script = ("--local-addr=127.0.0.1", EXAMPLES / "distributed.py")
    printed, _ = run("-m", "torch.distributed.run", *launch, *script, **loopback)
    fused = [("attention", 1), ("rms_norm", 1), ("silu_mul", 1)]
    for rank in range(2):
        for strategy in ("DDP", "FSDP2", "tensor parallel"):
            assert f"rank {rank}, {strategy}: gradients agree, fused {fused}" in printed
