import re

import tokenizers
import transformers
from processes import ROOT, run
from tiny_models import SIZES, tiny_model

EXAMPLES = ROOT / "examples"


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


def test_column_sparsity():
    printed, _ = run(EXAMPLES / "column_sparsity.py")
    densities = [int(percent) for percent in re.findall(r"(\d+)% nonzero", printed)]
    assert "'matmul_nnz': 1" in printed and densities[-1] < densities[0]


def test_two_gloo_processes():
    launch = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    script = ("--local-addr=127.0.0.1", EXAMPLES / "distributed.py")
    printed, _ = run("-m", "torch.distributed.run", *launch, *script, **loopback)
    fused = [("attention", 1), ("rms_norm", 1), ("silu_mul", 1)]
    for rank in range(2):
        for strategy in ("DDP", "FSDP2", "tensor parallel"):
            assert f"rank {rank}, {strategy}: gradients agree, fused {fused}" in printed
