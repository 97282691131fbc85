"""Models as people train them: with their dropout, softcap and sinks, and for the loss alone."""

import copy

import pytest
import torch
from compiled import Compiled
from numerics import assert_within_promise
from tiny_models import tiny_model, tokens

# So low a rate that nothing is dropped, and the gradients can be compared.
RATE = 1e-12


def loss_of(model, ids):
    visible = (torch.arange(ids.shape[1], device=ids.device) < 9).expand_as(ids).long()
    labels = ids.where(visible.bool(), -100)
    return model(ids, attention_mask=visible, labels=labels, use_cache=False).loss


@pytest.mark.parametrize(
    ("family", "attention", "changes"),
    [
        ("gpt2", "sdpa", {"attn_pdrop": RATE, "resid_pdrop": 0.0, "embd_pdrop": 0.0}),
        pytest.param(
            "bert",
            "eager",
            {"attention_probs_dropout_prob": RATE, "hidden_dropout_prob": 0.0},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "gemma2",
            "eager",
            {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "gpt_oss", "eager", {"experts_implementation": "batched_mm"}, marks=pytest.mark.slow
        ),
    ],
)
def test_attention_and_the_loss_are_fused(family, attention, changes):
    model, ids = (
        tiny_model(family, attention, num_hidden_layers=1, **changes).train(),
        tokens(2, 12),
    )
    model.loss_type = "ForCausalLM"  # Or transformers logs its guess, which breaks the graph.
    backend = Compiled()

    def gradients(function, model):
        found = torch.autograd.grad(function(model, ids), list(model.parameters()))
        return torch.cat([gradient.flatten() for gradient in found])

    assert_within_promise(
        gradients(torch.compile(loss_of, backend=backend, fullgraph=True), model),
        gradients(loss_of, model),
        gradients(loss_of, copy.deepcopy(model).double()),
    )
    fused = backend.report.fused
    assert fused["attention"] == fused["linear_cross_entropy"] == 1, backend.reasons
