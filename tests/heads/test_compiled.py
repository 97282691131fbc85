"""A draft step traces as one graph for any rows and keys, and the backend fuses it."""

import pytest
import torch
from drafting import causal_mask
from numerics import DEVICE, randn
from tiny_heads import tiny_deepseek_with_mtp, tiny_eagle3, tiny_qwen_with_mtp
from tiny_models import SIZES, tiny_model, tokens
from torch._dynamo.testing import CompileCounter

import ntcompile
from ntcompile.heads import mtp_head

_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention"]}
_BORROWING = {"has_embedding": False, "has_lm_head": False, "draft_vocab_size": 128}


def head_and_target(name, folder):
    if name.startswith("eagle3"):
        settings = {"layers": _WINDOW, **_BORROWING} if name.endswith("borrowing") else {}
        return tiny_eagle3(**settings), tiny_model("llama")
    model = tiny_deepseek_with_mtp(folder) if name == "deepseek_v3" else tiny_qwen_with_mtp(name)
    return mtp_head(model), model


class OnlyUpdates:
    def __init__(self, past):
        self.past = past

    def update(self, keys, values, layer_idx, **_):
        return [torch.cat(pair, 2) for pair in zip(self.past[layer_idx], (keys, values))]


def step(head, target, ids, tapped, positions, mask, past):
    features = head(target, ids, head.features(tapped), positions, mask, OnlyUpdates(past))
    logits = head.logits(target, features[:, -1])
    return logits, head.tokens(logits.argmax(-1))


def inputs_of(head, target, rows, keys):
    tapped = [randn(rows, 1, SIZES["hidden_size"]) for _ in head.taps]
    ids, positions = tokens(rows, 1), torch.full((rows, 1), keys, device=DEVICE)
    cache = head.new_cache()
    head(target, ids, head.features(tapped), positions, causal_mask(rows, 1, 1), cache)
    past = [
        [randn(rows, x.shape[1], keys - 1, x.shape[3]) for x in (layer.keys, layer.values)]
        for layer in cache.layers
    ]
    mask = causal_mask(rows, 1, keys).clone()
    mask[0, :, :, :2] = False
    for tensor in (ids, positions, mask, *tapped, *past[0]):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    for tensor, dim in ((mask, 3), (past[0][0], 2), (past[0][1], 2)):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return head, target, ids, tapped, positions, mask, past


@pytest.mark.parametrize(
    "name", ["eagle3", "eagle3 borrowing", "qwen3_5", "qwen3_5_moe_text", "deepseek_v3"]
)
@torch.no_grad()
def test_one_graph_serves_all_sizes(name, tmp_path):
    head, target = head_and_target(name, tmp_path)
    counter = CompileCounter()
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    for rows, keys in ((3, 7), (5, 12)):
        inputs = inputs_of(head, target, rows, keys)
        torch.testing.assert_close(compiled(*inputs), step(*inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("name", "norms"), [("eagle3", 4), pytest.param("qwen3_5_text", 7, marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_a_step_is_fused(name, norms, tmp_path):
    inputs = inputs_of(*head_and_target(name, tmp_path), rows=3, keys=7)
    report = ntcompile.explain(step, fullgraph=True, options={"ntops.force": True})(*inputs)
    assert report.fused == {"attention": 1, "rms_norm": norms, "rope": 2, "silu_mul": 1}
    assert not report.declined
