"""The engine serves models whose weights are packed."""

import pytest
import torch
from makers import MAKERS, by_bitsandbytes, write
from numerics import DEVICE
from tiny_models import tiny_model, tokens

import ntcompile


@pytest.mark.filterwarnings("error:ntcompile launches each step from the host")
@pytest.mark.parametrize("loader", ["ntcompile", "transformers"])
def test_packed_weights(loader, traced, steps, tmp_path):
    original, ids = tiny_model("llama", num_hidden_layers=1), tokens(2, 5)
    if loader == "transformers":
        model = by_bitsandbytes(original, tmp_path, torch.float32)
    else:
        write(original, MAKERS["gptq_ordered"](), tmp_path / "model")
        model = ntcompile.from_pretrained(tmp_path / "model", device_map=DEVICE)
    greedy = {"do_sample": False, "max_new_tokens": 5, "eos_token_id": None}
    assert torch.equal(ntcompile.generate(model, ids, **greedy), model.generate(ids, **greedy))
    assert traced and steps
