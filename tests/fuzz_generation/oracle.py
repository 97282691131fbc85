"""Compare one call of ours with transformers' own, on an equal model."""

import copy
from unittest import mock

import torch
from torch.testing import assert_close

# In float32, rounding is far below this, and a mistake is far above.
TOLERANCE = 2e-4


def sequences_of(output):
    return getattr(output, "sequences", output)


def cache_of(output):
    return output[-1] if hasattr(output, "sequences") else None


def led_along(tokens, generate):
    """Call `generate`, and have its loop choose `tokens` wherever it could have chosen them.

    That holds for any token that it can draw, and in greedy decoding for one that nearly ties.
    Anywhere else it makes its own choice, and so the texts part.
    """
    columns, argmax = iter(tokens.T), torch.argmax

    def follow(values, is_possible):
        if (column := next(columns, None)) is None or len(column) != len(values):
            return argmax(values, -1)
        return column.where(
            is_possible(values.gather(1, column[:, None])[:, 0]), argmax(values, -1)
        )

    def greedy(scores, dim):
        return follow(scores, lambda score: score >= scores.amax(-1) - TOLERANCE / 10)

    def drawn(probs, num_samples):
        return follow(probs, lambda prob: prob > 0)[:, None]

    with mock.patch.multiple(torch, argmax=greedy, multinomial=drawn):
        return generate()


def _assert_same_cache(ours, theirs, mask):
    if hasattr(theirs, "cross_attention_cache"):
        assert ours.is_updated == theirs.is_updated
        for name in ("self_attention_cache", "cross_attention_cache"):
            _assert_same_cache(getattr(ours, name), getattr(theirs, name), mask[:, :0])
        return
    assert type(ours) is type(theirs) and len(ours.layers) == len(theirs.layers)
    for index, (mine, other) in enumerate(zip(ours.layers, theirs.layers)):
        assert type(mine) is type(other)
        for name in ("conv_states", "recurrent_states", "has_previous_state"):
            found, expected = (getattr(layer, name, None) for layer in (mine, other))
            assert_close(found, expected, atol=TOLERANCE, rtol=TOLERANCE)
        if not hasattr(other, "get_seq_length"):
            continue
        length = int(other.get_seq_length())
        assert int(mine.get_seq_length()) == length
        if not length or not hasattr(other, "keys"):
            continue
        visible = torch.nn.functional.pad(mask, (0, length - mask.shape[1]), value=1).bool()
        for found, expected in ((mine.keys, other.keys), (mine.values, other.values)):
            assert found.shape == expected.shape, f"layer {index} has another shape"
            found, expected = (x[:, :, :length].transpose(1, 2) for x in (found, expected))
            held = visible[:, -expected.shape[1] :]  # Nothing can read the others.
            assert_close(found[held], expected[held], atol=TOLERANCE, rtol=TOLERANCE)


def assert_same_output(ours, theirs, mask):
    assert type(ours) is type(theirs)
    found, expected = sequences_of(ours), sequences_of(theirs)
    assert found.dtype == expected.dtype and found.tolist() == expected.tolist(), (
        f"the tokens differ: {found[:, mask.shape[1] :].tolist()}, "
        f"expected {expected[:, mask.shape[1] :].tolist()}"
    )
    if hasattr(theirs, "sequences"):
        assert ours.keys() == theirs.keys()
        for name in ours.keys() & {"logits", "scores"}:
            assert_close(ours[name], theirs[name], atol=TOLERANCE, rtol=TOLERANCE)


def assert_same_caches(ours, theirs, mask):
    if (cache := cache_of(theirs)) is not None:
        _assert_same_cache(
            cache_of(ours), cache, mask.repeat_interleave(len(theirs[0]) // len(mask), 0)
        )


def state_of(model):
    """All that a call may leave behind."""
    modules = [
        (name, module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
        for name, module in model.named_modules()
    ]
    configs = model.config.to_dict(), model.generation_config.to_dict()
    return (
        modules,
        copy.deepcopy(configs),
        {k: v.tolist() for k, v in model.state_dict().items() if v.numel() < 7000},
    )
