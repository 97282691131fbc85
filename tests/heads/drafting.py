"""Run a head as the engine does: over a prompt, and then from its own features."""

import torch
from numerics import DEVICE

ROWS, PROMPT, STEPS = 2, 6, 2


def causal_mask(rows, count, keys):
    visible = torch.ones(count, keys, dtype=torch.bool, device=DEVICE).tril(keys - count)
    return visible.expand(rows, 1, count, keys)


@torch.no_grad()
def tapped_states(head, target, ids):
    head.require_target(target)
    states = target(ids[:, :PROMPT], output_hidden_states=True).hidden_states
    return [states[tap] for tap in head.taps]


@torch.no_grad()
def drafted_logits(head, target, ids):
    """[rows, PROMPT + STEPS, draft vocabulary]. The steps take `ids` for their drafts."""
    features, cache = head.features(tapped_states(head, target, ids)), head.new_cache()
    positions, outputs, start = torch.arange(ids.shape[1]).to(ids).expand_as(ids), [], 1
    for count in (PROMPT, *[1] * STEPS):
        span, mask = slice(start, start + count), causal_mask(len(ids), count, start + count - 1)
        features = head(target, ids[:, span], features, positions[:, span], mask, cache)
        outputs += features.unbind(1)
        features, start = features[:, -1:], start + count
    return torch.stack([head.logits(target, each) for each in outputs], 1)


def results_of(module):
    """A list that gets each result of the module."""
    results = []
    module.register_forward_hook(lambda _, __, result: results.append(result))
    return results
