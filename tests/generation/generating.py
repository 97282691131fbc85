"""What the tests of generation share. A hand-over that a test does not expect is an error."""

import torch
from numerics import DEVICE
from tiny_models import tokens

import ntcompile
from ntcompile.generation.adapters import models

GREEDY = {"do_sample": False, "max_new_tokens": 6, "eos_token_id": None}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def padded(batch=3, length=9):
    ids = tokens(batch, length)
    visible = torch.arange(length, device=DEVICE) >= 2 * torch.arange(batch, device=DEVICE)[:, None]
    return {"input_ids": ids * visible, "attention_mask": visible.long()}


def agree(model, *args, **kwargs):
    ours = ntcompile.generate(model, *args, **GREEDY | kwargs)
    theirs = model.generate(*args, **GREEDY | kwargs)
    if kwargs.get("output_logits"):
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    ours, theirs = (getattr(output, "sequences", output) for output in (ours, theirs))
    assert torch.equal(ours, theirs)
    return ours


def alone(model, prompt, **settings):
    """transformers' new tokens for one prompt."""
    ids = torch.tensor([prompt], device=DEVICE)
    text = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return text[0, len(prompt) :].tolist()


def engine_of(model):
    (engine,) = models._MEMORIES[model].engines.values()
    return engine


def cached_tokens(model):
    """How many the pool of each layer has room for."""
    return [len(keys) for keys, *_ in engine_of(model).runner.pools.layers]
